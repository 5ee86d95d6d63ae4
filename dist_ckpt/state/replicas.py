"""Which tensors in a wrapper's state dict are parameters and moments. They are known by their memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dist_ckpt.format.keys import ZEROS
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.ownership import address_of, is_one_of_many, is_stock, plain_tensors, states_of, untouched


def mark_replicas(out: Capture, bare: Collection[Any], held: Collection[Any]) -> None:
    """Give them the roles that spare a save from hashing them whole. `bare` are the state's own objects."""
    if not is_one_of_many():
        return
    modules = [one for one in held if isinstance(one, nn.Module)]
    optimizers = [one for one in (*bare, *held) if isinstance(one, torch.optim.Optimizer)]
    if not held and all(map(is_stock, optimizers)):
        return
    found = sorted((pair for module in modules for pair in _roles(module)), key=lambda pair: pair[1] == Role.SHARED)
    roles = {address_of(one): role for parameter, role in found for one in plain_tensors(parameter)}
    for tensor in out.tensors.values():  # what a bare object says of a parameter goes first
        if tensor.role != Role.LOOSE and tensor.shard.local.numel():
            roles[address_of(tensor.shard.local)] = tensor.role
    spare: set[Hashable] = set()
    zeros: set[Hashable] = set()
    for optimizer in optimizers:
        restored, blank, _ = untouched(optimizer)
        for parameter, state in states_of(optimizer):
            role = next((roles.get(address_of(one)) for one in plain_tensors(parameter)), None)
            addresses = [address_of(one) for one in plain_tensors(state)]
            if role == Role.SHARED:
                own = set(addresses) - set(map(address_of, plain_tensors(parameter)))
                spare |= own & restored
                zeros |= own & blank
            if role in (Role.SHARED, Role.ALIKE):  # other optimizers may keep state that differs by rank on purpose
                for address in addresses:
                    roles.setdefault(address, role if is_stock(optimizer) else Role.ALIKE)
    zero_keys = []
    for key, tensor in out.tensors.items():
        address = address_of(tensor.shard.local)
        if address in zeros and tensor.role != Role.PRIVATE:
            out.tensors[key] = tensor._replace(role=Role.BLANK)
            zero_keys.append(key)
        elif address in spare and tensor.role != Role.PRIVATE:
            out.tensors[key] = tensor._replace(role=Role.SPARE)
        elif tensor.role == Role.LOOSE and roles.get(address) in (Role.SHARED, Role.ALIKE):
            out.tensors[key] = tensor._replace(role=roles[address])
    if zero_keys:
        out.add_tree(ZEROS, zero_keys, Role.PRIVATE)


def _roles(module: nn.Module) -> Iterator[tuple[torch.Tensor, Role]]:
    """Only DDP says that parameters are replicas. Without it, the ranks may hold other models under the same names."""
    synchronized: set[int] = set()
    for part in module.modules():  # parents come first
        if isinstance(part, nn.parallel.DistributedDataParallel) and _keeps_all_ranks_equal(part):
            named = part.module.named_parameters()
            synchronized.update(id(one) for name, one in named if name not in part.parameters_to_ignore)
        for parameter in part.parameters(recurse=False):
            if id(parameter) in synchronized:
                yield parameter, Role.SHARED
            elif not isinstance(part, nn.Embedding | nn.EmbeddingBag):  # a sample would miss the few rows that differ
                yield parameter, Role.ALIKE


def _keeps_all_ranks_equal(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """A communication hook may let the ranks part on purpose, as local SGD does."""
    return not getattr(ddp, "_comm_hooks", None) and ddp.process_group.size() == dist.get_world_size()
