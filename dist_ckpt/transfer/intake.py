"""Bringing one rank's tensors in, so that no live tensor changes before every rank's data is verified."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dist_ckpt.dcp.reader import read_tensors
from dist_ckpt.errors import StorageError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.state.copying import synchronize
from dist_ckpt.state.reads import Action, ShardRead
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import copy_into, is_flat, memory_of, torch_dtype
from dist_ckpt.transfer.host import copy_all, ranks_on_this_host, spare_host_bytes
from dist_ckpt.transfer.snapshot import Snapshot


class Intake:
    """Live tensors go through a host copy. With `two_passes` they are verified first and read in place later."""

    def __init__(self, source: Source, snapshot: Snapshot, two_passes: bool | None) -> None:
        self._checkpoint, self._snapshot, self._new = source.checkpoint, snapshot, source.new_reads
        self._live = [read for read in source.live_reads if read.shard.local.numel()]
        needed = sum(read.shard.local.numel() * ITEM_SIZES[read.stored.dtype] for read in self._live)
        needed += sum(read.shard.local.nbytes for read in self._new if read.shard.local.is_cpu)
        self._two_passes = needed > spare_host_bytes() / 2 if two_passes is None else two_passes
        self._copies: list[torch.Tensor] = []
        self.bytes_read = 0

    def fetch(self, audited: Sequence[int]) -> None:
        reads = list(self._new)
        if self._two_passes:
            reads += [ShardRead(read.stored, read.shard, Action.VERIFY) for read in self._live]
        else:
            forms = [(torch_dtype(stored.dtype), shard.local.shape) for stored, shard, _ in self._live]
            self._copies = self._snapshot.tensors(forms)
            copied = zip(self._live, self._copies, strict=True)
            reads += [ShardRead(stored, shard._replace(local=copy)) for (stored, shard, _), copy in copied]
        synchronize([read.shard.local for read in self._new])
        # The page cache pays off only if the bytes are read again: in a second pass, or by this host's other ranks.
        on_host = ranks_on_this_host() * sum(read.shard.local.nbytes for read in reads)
        once = not self._two_passes and on_host < 1.5 * self._checkpoint.summary.bytes
        try:
            self.bytes_read += read_tensors(self._checkpoint, reads, audited, once=once)
        except StorageError:
            self._snapshot.release()  # a read that timed out may still write to it
            raise

    def overwrite_live(self) -> None:
        targets = [read.shard.local for read in self._live]
        synchronize(targets)
        if self._two_passes:
            self.bytes_read += read_tensors(self._checkpoint, self._live)
        else:
            pairs = list(zip(targets, self._copies, strict=True))
            copy_all(pair for pair in pairs if pair[0].is_cpu)
            for target, copy in (pair for pair in pairs if not pair[0].is_cpu):
                copy_into(target, copy)
            self._copies = []
            self._snapshot.rest()
        # Writing to memory is unknown to autograd, which must refuse a backward pass over the old values.
        torch.autograd.graph.increment_version([target for target in targets if not target.is_inference()])
        synchronize([read.shard.local for read in (*self._live, *self._new)])
