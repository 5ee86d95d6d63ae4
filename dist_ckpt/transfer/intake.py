"""Bringing one rank's tensors in, so that no live tensor changes before every rank's data is verified."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from dist_ckpt.dcp.reader import read_tensors, verify_tensors
from dist_ckpt.errors import StorageError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.sources.readable import Verified
from dist_ckpt.state.copying import synchronize
from dist_ckpt.state.reads import ShardRead
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import copy_into, is_flat, memory_of, torch_dtype
from dist_ckpt.transfer.host import copy_all, ranks_on_this_host, spare_host_bytes
from dist_ckpt.transfer.snapshot import Snapshot


class Intake:
    """New tensors are read in place. Live ones are read twice, or else wait in a host copy."""

    def __init__(self, source: Source, snapshot: Snapshot, low_memory: bool | None) -> None:
        self._checkpoint, self._snapshot, self._new = source.checkpoint, snapshot, source.new_reads
        self._live = [read for read in source.live_reads if read.shard.local.numel()]
        self._is_local = self._checkpoint.is_local()
        # Elsewhere a second pass costs as much as the first, and the files may be gone by then.
        self._two_passes = self._is_local or not self._has_room() if low_memory is None else low_memory
        self._copies: list[torch.Tensor] = []
        self._verified: Verified | None = None
        self._held = contextlib.ExitStack()
        self.bytes_read = 0

    def fetch(self, audited: Sequence[int]) -> None:
        reads = list(self._new)
        if self._two_passes:
            self._verified = verify_tensors(self._checkpoint, self._live, audited, self._held)
            self.bytes_read, audited = self._verified.size, ()
        else:
            forms = [(torch_dtype(stored.dtype), shard.local.shape) for stored, shard, _ in self._live]
            self._copies = self._snapshot.tensors(forms)
            copied = zip(self._live, self._copies, strict=True)
            reads += [ShardRead(stored, shard._replace(local=copy)) for (stored, shard, _), copy in copied]
        synchronize([read.shard.local for read in self._new])
        # The page cache pays off only if this host's other ranks read the same bytes.
        on_host = ranks_on_this_host() * sum(read.shard.local.nbytes for read in (*self._new, *self._live))
        once = on_host < 1.5 * self._checkpoint.summary.bytes
        try:
            self.bytes_read += read_tensors(self._checkpoint, reads, audited, once=once)
        except StorageError:
            self._snapshot.release()  # a read that timed out may still write to it
            raise

    def close(self) -> None:
        self._held.close()
        self._verified = None

    def _has_room(self) -> bool:
        needed = sum(read.shard.local.numel() * ITEM_SIZES[read.stored.dtype] for read in self._live)
        needed += sum(read.shard.local.nbytes for read in self._new if read.shard.local.is_cpu)
        return needed <= spare_host_bytes() / 2

    def overwrite_live(self) -> None:
        targets = [read.shard.local for read in self._live]
        synchronize(targets)
        if self._verified:
            self._verified.deliver()
            self.bytes_read += 0 if self._is_local else self._verified.size
            self.close()  # before a loader forks its workers, which would keep deleted files on the disk
        else:
            flat = []
            for target, copy in zip(targets, self._copies, strict=True):
                if is_flat(target) and target.dtype == copy.dtype:
                    flat.append((memory_of(target), memory_of(copy)))
                else:
                    with torch.inference_mode(target.is_inference()):
                        copy_into(target, copy)
            copy_all(flat)
            self._copies = []
            self._snapshot.rest()
        # Writing to memory is unknown to autograd, which must refuse a backward pass over the old values.
        torch.autograd.graph.increment_version([target for target in targets if not target.is_inference()])
        synchronize([read.shard.local for read in (*self._live, *self._new)])
