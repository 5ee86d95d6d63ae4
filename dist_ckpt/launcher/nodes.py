"""From the sizes and addresses that `resume` was given to torchrun's options."""

from __future__ import annotations

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from dist_ckpt.errors import UsageError
from dist_ckpt.format.manifest import MAX_WORLD_SIZE

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Nodes:
    fewest: int
    most: int
    ranks_per_node: int

    @staticmethod
    def checked(nnodes: str, ranks_per_node: int | None, world_size: int | None, saved_size: int | None) -> Nodes:
        """`world_size` is the size with all nodes present. With no size given, the job keeps the saved one."""
        match = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", nnodes)
        fewest, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= fewest <= most:
            raise UsageError(f"--nnodes must be a count or a range such as 1:4, not {nnodes!r}.")
        if ranks_per_node is None:
            # An elastic job may have saved with any number of its nodes, so the saved size says nothing of one node.
            size = world_size or (saved_size if fewest == most else None)
            if size is None:
                raise UsageError("Give the job's size, as --world-size or as --nproc-per-node.")
            if size % most:
                raise UsageError(f"{size} ranks cannot be spread evenly over {most} nodes. Give another --world-size.")
            ranks_per_node = size // most
        if world_size not in (None, most * ranks_per_node):
            raise UsageError(
                f"--world-size is {world_size}, but --nnodes {nnodes} and --nproc-per-node {ranks_per_node} make "
                f"{most * ranks_per_node}. Leave one of the sizes out."
            )
        if most * ranks_per_node > MAX_WORLD_SIZE:
            raise UsageError(f"A job can have {MAX_WORLD_SIZE} ranks at most, not {most * ranks_per_node}.")
        return Nodes(fewest, most, ranks_per_node)

    @property
    def world_sizes(self) -> list[int]:
        return [count * self.ranks_per_node for count in range(self.fewest, self.most + 1)]

    def options(self, passed: Mapping[str, object]) -> list[str]:
        """`passed` has the user's torchrun options by name, with None for those left out."""
        given = {name: value for name, value in passed.items() if value is not None}
        defaults: dict[str, object] = {}
        if "rdzv-endpoint" in given:
            if "node-rank" not in given or self.fewest < self.most:
                defaults = {"rdzv-backend": "c10d"}  # torchrun's own default would make every node number zero
        elif self.fewest < self.most or (self.most > 1 and "master-addr" not in given):
            raise UsageError("Several nodes need a place to meet. Give --rdzv-endpoint HOST:PORT.")
        elif not given.keys() & {"master-addr", "master-port", "rdzv-backend"}:
            defaults = {"rdzv-backend": "c10d", "rdzv-endpoint": f"{_LOOPBACK}:0", "local-addr": _LOOPBACK}
            defaults["rdzv-id"] = uuid.uuid4().hex[:8]
        nnodes = self.most if self.fewest == self.most else f"{self.fewest}:{self.most}"
        chosen = {"nnodes": nnodes, "nproc-per-node": self.ranks_per_node, **defaults, **given}
        return [f"--{name}={value}" for name, value in chosen.items()]
