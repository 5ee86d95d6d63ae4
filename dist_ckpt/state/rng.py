"""Random streams: the global ones, and generators in the state."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from dist_ckpt.errors import StateMismatchError
from dist_ckpt.format.keys import GLOBAL_RNG, is_under, join_key, public_name
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.state.adapter import Adapter
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.devices import accelerator_type, is_started, using
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import memory_of

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class RandomStream(NamedTuple):
    kind: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _torch_stream(
    kind: str, get: Callable[[], torch.Tensor], put: Callable[[torch.Tensor], object], seed: Any
) -> RandomStream:
    return RandomStream(
        f"torch on {kind}",
        lambda: bytes(memory_of(get())),
        lambda state: put(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        seed,
    )


def stream_of(generator: Any) -> RandomStream:
    """The modules `random` and `numpy.random` stand for their global generators."""
    if isinstance(generator, torch.Generator):
        return _torch_stream(generator.device.type, generator.get_state, generator.set_state, generator.manual_seed)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator

        def put(state: Any) -> None:
            bits.state = state

        return RandomStream(type(bits).__name__, lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    if generator is random or isinstance(generator, random.Random):
        return RandomStream("Python", generator.getstate, generator.setstate, generator.seed)
    return RandomStream(
        "NumPy",
        lambda: generator.get_state(legacy=False),
        generator.set_state,
        lambda seed: generator.seed(seed % 2**32),
    )


def global_streams(devices: Sequence[torch.device] = ()) -> dict[str, RandomStream]:
    """A device's key gives its place among `devices`, since a restarted rank may have another index."""
    generators = {"python": random, "numpy": np.random, "torch": torch.default_generator}
    streams = {join_key(GLOBAL_RNG, name): stream_of(generator) for name, generator in generators.items()}
    for place, device in enumerate(devices):
        streams[join_key(GLOBAL_RNG, f"{device.type}+{place}" if place else device.type)] = _device_stream(device)
    return streams


def _device_stream(device: torch.device) -> RandomStream:
    module: Any = torch.get_device_module(device)

    def seed(number: int) -> None:
        with using(device):
            module.manual_seed(number)

    return _torch_stream(
        device.type, lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device), seed
    )


class keep_global_rng:
    """Undo whatever the block draws, on any device. Reading a generator does not start its device."""

    def __enter__(self) -> None:
        kind = accelerator_type()
        count = torch.accelerator.device_count() if kind and is_started(kind) else 0
        streams = global_streams([torch.device(f"{kind}:{index}") for index in range(count)])
        self._saved = [(stream, stream.get()) for stream in streams.values()]

    def __exit__(self, *exception: object) -> None:
        for stream, state in self._saved:
            # Any write to a CUDA generator makes cuDNN reseed the dropout of RNNs. torch's states are bytes.
            if not (isinstance(state, bytes) and stream.get() == state):
                stream.set(state)


def token_of(stream: RandomStream) -> int:
    """Equal on ranks whose streams are in the same state."""
    return xxh3_64_intdigest(msgspec.json.encode(_printable(stream.get())))


def _printable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_printable(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else repr(state)


class StreamAdapter(Adapter):
    kind = "generator"
    order = 4

    def entry(self) -> ObjectEntry:
        return ObjectEntry(self.kind, self.obj.kind)

    def capture(self, out: Capture) -> None:
        out.add_value(self.key, self.obj.get())

    def plan(self, source: Source) -> None:
        checkpoint = source.checkpoint
        saved = checkpoint.value_sources(self.key) or [0] * checkpoint.summary.world_size
        origin, is_kept = source.saved_rank, True
        if origin is None:
            untouched = [(0, None)] * source.world_size  # an accelerator that the job has not used yet
            origin, is_kept = origin_of_stream(saved, source.stream_peers.get(self.key, untouched), source.rank)
            if is_kept and source.rank < len(saved) and saved[origin] != saved[source.rank]:
                source.report.note_borrowed(public_name(self.key), origin)
        if is_kept and saved[origin] >= 0:
            self._planned = source.as_rank(origin).value(self.key)
            return
        source.report.note_reseeded(self.key)
        base = source.as_rank(0).tree(self.key)
        self._seed = xxh3_64_intdigest(msgspec.json.encode([base, self.key, checkpoint.summary.step, origin])) >> 1

    def apply(self) -> None:
        if self._planned is None:
            self.obj.seed(self._seed)
        else:
            super().apply()

    def check(self, state: Any) -> None:
        before = self.obj.get()
        try:
            self.obj.set(state)
        except Exception as error:
            way_out = "rng=False" if is_under(self.key, GLOBAL_RNG) else "only="
            raise StateMismatchError(f"The saved state of {self.key} does not fit ({error}); see {way_out}.") from error
        finally:
            self.obj.set(before)

    def load(self, value: Any) -> None:
        self.obj.set(value)


def origin_of_stream(saved: Sequence[int], live: Sequence[Any], rank: int) -> tuple[int, bool]:
    """On a resize: (old rank, True) to continue a stream, or (new rank, False) to derive one from that number.

    `saved` gives for each old rank the lowest rank that shared its stream. `live` gives for each new rank the
    state of its stream before the restore, and the data that it shares with others, if it says so.
    """
    old, states = len(saved), {state for state, _ in live}
    if old > 1 and len(set(saved)) == 1 and len(states) == 1:
        return 0, True
    peers: Sequence[Hashable] = live
    sizes = set(Counter(peers).values())  # groups of unequal size are an accident, such as a draw on rank zero alone
    if len(sizes) == 1 and 1 not in sizes and (len(peers) not in sizes or live[0][1] is not None):
        # The new job has told its groups of peers apart, by their seeds or by their data.
        leaders = {token: number for number, token in reversed(list(enumerate(peers)))}
        leader = leaders[peers[rank]]
        taken = {saved[number] for number in leaders.values() if number < min(leader, old)}
        return leader, leader < old and saved[leader] not in taken
    if rank < old:
        return rank, True
    width = saved.count(saved[0])
    if all(source == number // width * width for number, source in enumerate(saved)):
        leader = rank // width * width
        return leader, leader < old
    period = len(set(saved))
    if all(source == number % period for number, source in enumerate(saved)):
        return rank % period, True
    return rank, False
