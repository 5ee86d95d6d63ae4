"""The tagged JSON tree in which Python values are stored: the parts that need no torch.

JSON's own types stand for themselves. Anything else is an object whose "$" names its type.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any

Tree = Any

TAG = "$"
NOT_BEGUN = "not begun"  # marks what is stored in place of the state of a torchdata loader that had no iterator
MAX_VALUE_DEPTH = 64
MAX_TREE_DEPTH = 4 * MAX_VALUE_DEPTH + 8  # one level of a value takes up to three of JSON


def tag_of(node: Tree) -> Any:
    return node.get(TAG) if isinstance(node, dict) else None


def encode_float(number: float) -> Tree:
    return number if math.isfinite(number) else {TAG: "float", "bits": struct.pack(">d", number).hex()}


def decode_float(node: Tree) -> float:
    return float(struct.unpack(">d", bytes.fromhex(node["bits"]))[0])


def tensor_nodes(tree: Tree) -> Iterator[dict[str, Any]]:
    """Every reference to a stored tensor. `ValueError` if the tree is nested too deeply or a reference is broken."""
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        if depth > MAX_TREE_DEPTH:
            raise ValueError("a value is nested too deeply")
        if isinstance(node, dict):
            if node.get(TAG) == "tensor":
                if not isinstance(node.get("key"), str):
                    raise ValueError("a tensor reference has no key")
                yield node
                continue
            node = node.values()
        elif not isinstance(node, list):
            continue
        stack.extend((child, depth + 1) for child in node if isinstance(child, dict | list))
