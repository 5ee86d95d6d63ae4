"""Bringing one rank's tensors in, so that no live tensor changes before every rank's data is verified."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from dist_ckpt.dcp.reader import read_tensors, verify_tensors
from dist_ckpt.errors import StorageError
from dist_ckpt.sources.readable import Verified
from dist_ckpt.state.copying import synchronize
from dist_ckpt.state.devices import empty_cache, spare_device_bytes
from dist_ckpt.state.reads import ShardRead
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import copy_into, new_tensor, torch_dtype
from dist_ckpt.state.uploads import Uploads
from dist_ckpt.transfer.host import copy_all, ranks_on_this_host
from dist_ckpt.transfer.snapshot import Snapshot

_SHARE_OF_DEVICE = 0.8  # of its spare memory; building the values and strided copies need some too

_Waiting = list[tuple[ShardRead, torch.Tensor]]  # live reads, and the copies in which their data waits


class Intake:
    """New tensors are read in place. A live one is read twice, or else waits in a copy on its device or the host."""

    def __init__(self, source: Source, snapshot: Snapshot, low_memory: bool | None) -> None:
        self._checkpoint, self._snapshot, self._new = source.checkpoint, snapshot, source.new_reads
        self._live = [read for read in source.live_reads if read.shard.local.numel()]
        self._is_local, self._low_memory = self._checkpoint.is_local(), low_memory
        self._on_devices: _Waiting = []
        self._on_host: _Waiting = []
        self._verified: Verified | None = None
        self._held = contextlib.ExitStack()
        self.bytes_read = 0

    @property
    def has_device_copies(self) -> bool:
        return bool(self._on_devices)

    def fetch(self, audited: Sequence[int]) -> None:
        twice = self._find_room()
        targets = [read.shard.local for read in (*self._new, *self._live)]
        self._uploads = Uploads(self._snapshot.vacate(), (one.nbytes for one in targets if not one.is_cpu))
        # The page cache pays off only if this host's other ranks read the same bytes.
        once = ranks_on_this_host() * sum(one.nbytes for one in targets) < 1.5 * self._checkpoint.summary.bytes
        if twice:
            checkpoint = self._checkpoint.for_sole_reader() if once else self._checkpoint
            self._verified = verify_tensors(checkpoint, twice, audited, self._held, self._uploads)
            self.bytes_read, audited = self._verified.size, ()
        waiting = (*self._on_devices, *self._on_host)
        reads = [*self._new, *(ShardRead(read.stored, read.shard._replace(local=copy)) for read, copy in waiting)]
        synchronize([read.shard.local for read in reads])
        try:
            with self._uploads.finishing():
                self.bytes_read += read_tensors(self._checkpoint, reads, audited, once=once, uploads=self._uploads)
        except StorageError:
            self._snapshot.release()  # a read that timed out may still write to it
            raise

    def overwrite_live(self) -> None:
        targets = [read.shard.local for read in self._live]
        synchronize(targets)
        with self._uploads.finishing():
            if self._verified:
                self._verified.deliver()
                is_fetched_twice = self._checkpoint.has_checksums and not self._is_local
                self.bytes_read += self._verified.size if is_fetched_twice else 0
            self._deliver_copies()
        # Writing to memory is unknown to autograd, which must refuse a backward pass over the old values.
        torch.autograd.graph.increment_version([target for target in targets if not target.is_inference()])
        synchronize([read.shard.local for read in (*self._live, *self._new)])
        self.close()  # before a loader forks its workers, which would keep deleted files on the disk

    def close(self) -> None:
        self._held.close()
        devices = {copy.device for _, copy in self._on_devices}
        self._verified, self._on_devices, self._on_host = None, [], []
        empty_cache(devices)  # NCCL allocates outside of torch's cache

    def _find_room(self) -> list[ShardRead]:
        """Makes the copies, and returns the reads that have none."""
        # From anywhere but a local disk a second pass costs as much as the first, and the files may be gone by then.
        if self._is_local if self._low_memory is None else self._low_memory:
            return self._live
        if self._low_memory is False:
            self._wait_on_host(self._live)
            return []
        rest = self._wait_on_devices()
        needed = sum(read.shard.local.numel() * torch_dtype(read.stored.dtype).itemsize for read in rest)
        needed += sum(read.shard.local.nbytes for read in self._new if read.shard.local.is_cpu)
        if rest and self._snapshot.make_room(needed):
            with contextlib.suppress(MemoryError, OSError):
                self._wait_on_host(rest)
                return []
        return rest

    def _wait_on_devices(self) -> list[ShardRead]:
        """As many as fit. Returns the others."""
        devices = {read.shard.local.device for read in self._live if not read.shard.local.is_cpu}
        room, rest = {device: spare_device_bytes(device) * _SHARE_OF_DEVICE for device in devices}, []
        try:
            for read in self._live:
                local = read.shard.local
                if local.nbytes <= room.get(local.device, 0):
                    self._on_devices.append((read, new_tensor(local.shape, local.dtype, local.device)))
                    room[local.device] -= local.nbytes
                else:
                    rest.append(read)
        except torch.OutOfMemoryError:  # the memory is in fragments, or another process has taken it
            self.close()
            return self._live
        return rest

    def _wait_on_host(self, reads: list[ShardRead]) -> None:
        forms = [(torch_dtype(stored.dtype), shard.local.shape) for stored, shard, _ in reads]
        self._on_host = list(zip(reads, self._snapshot.tensors(forms), strict=True))

    def _deliver_copies(self) -> None:
        for read, copy in self._on_devices:
            with torch.inference_mode(read.shard.local.is_inference()):
                copy_into(read.shard.local, copy)
        pairs = [(read.shard.local, copy) for read, copy in self._on_host]
        copy_all(pair for pair in pairs if pair[0].is_cpu)
        for_devices = [pair for pair in pairs if not pair[0].is_cpu]
        for target, copy in for_devices:
            self._uploads.send(target, copy)
        if for_devices:
            self._snapshot.release_pageable()  # no save would use it
        elif pairs:
            self._snapshot.rest()
