"""An optimizer's state for a parameter that has grown since it was saved."""

from __future__ import annotations

import math

import torch

from dist_ckpt.format.layout import Shape
from dist_ckpt.format.tree import Tree, tag_of, tensor_nodes
from dist_ckpt.state.growing import has_grown
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import is_lazy


def shape_before_growth(source: Source, key: str, parameter: torch.Tensor) -> Shape | None:
    """None unless the parameter is stored under this key, and is larger now."""
    checkpoint = source.checkpoint
    if source.has_value(key) and tag_of(tree := checkpoint.value(key, source.saved_rank)) == "tensor":
        key = tree["key"]  # a tied weight
    if is_lazy(parameter) or not source.has_tensor(key):
        return None
    shape = checkpoint.tensor(key, source.saved_rank).shape
    return shape if has_grown(shape, parameter.shape) else None


def can_be_padded(source: Source, state: Tree, before: Shape, parameter: torch.Tensor) -> bool:
    """Moments can. Factored or quantized state cannot, and neither can what must not be zero."""
    if isinstance(state, dict) and "step_size" in state:  # Rprop only ever multiplies it
        return False
    stored = [source.stored(node["key"]) for node in tensor_nodes(state)]
    return all(source.may_grow(one, parameter) if one.shape == before else math.prod(one.shape) == 1 for one in stored)
