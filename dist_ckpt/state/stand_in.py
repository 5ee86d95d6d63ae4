"""One face for the sharded tensors that are not DTensors: FSDP1's slices of parameters, and `ShardedTensor`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from dist_ckpt.errors import UnsupportedStateError

if TYPE_CHECKING:
    from dist_ckpt.state.sharding import ShardBox

_aten = torch.ops.aten
_COPIES = (_aten.detach.default, _aten.alias.default, _aten.clone.default, _aten._to_copy.default)


class StandIn(torch.Tensor):
    """Has the shape of the whole tensor, and holds this rank's part of it. It can be copied, but not computed with."""

    local: torch.Tensor
    boxes: tuple[ShardBox, ...]
    origin: Any  # the ShardedTensor that it is sharded like, or None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, local: torch.Tensor, shape: Sequence[int], boxes: tuple[ShardBox, ...], origin: Any = None) -> Any:
        made = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=local.dtype, device=local.device)
        made.local, made.boxes, made.origin = local, boxes, origin
        return made

    def over(self, local: torch.Tensor) -> StandIn:
        """Another tensor that is sharded in the same way."""
        made: StandIn = StandIn(local, self.shape, self.boxes, self.origin)
        return made

    def as_parameter(self, requires_grad: bool) -> StandIn:
        self._is_param = True  # how torch marks a subclass as an nn.Parameter
        self.requires_grad_(requires_grad)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn(shape={tuple(self.shape)}, local={self.local!r})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _COPIES:
            return args[0].over(func(args[0].local, *args[1:], **(kwargs or {})))
        if func is _aten.copy_.default:
            target, values = args[:2]
            if isinstance(target, StandIn) and isinstance(values, StandIn) and values.boxes == target.boxes:
                target.local.copy_(values.local)
                return target
        raise UnsupportedStateError(
            f"A state_dict or load hook applies {func} to a parameter that FSDP1 has split between the ranks. "
            "Shard the model with fully_shard, or take the hook off."
        )
