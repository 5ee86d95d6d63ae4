"""A save, from capture to commit."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dist_ckpt.state.copying import bytes_of, synchronize
from dist_ckpt.transfer.digests import digests_of
from dist_ckpt.transfer.plan import Orders, Outline, Plan, Split
from dist_ckpt.engine.ranks import Ranks
from dist_ckpt.engine.share import Share
from dist_ckpt.engine.staging import Staging
from dist_ckpt.engine.writer import write_share
from dist_ckpt.errors import CheckpointError, RankLostError, UsageError
from dist_ckpt.events import Event, Reporter, log
from dist_ckpt.format.manifest import Contents, Metric, Provenance
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.format.receipt import Receipt, ShardFile
from dist_ckpt.format.tree import Tree
from dist_ckpt.run.commit import ShardReport, write_receipt
from dist_ckpt.run.job import Job
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.live import LiveState
from dist_ckpt.state.tensors import is_flat
from dist_ckpt.storage import Store

_WRITERS_THAT_COPY = 3  # each holds one file's data, which bounds the extra memory


class _Attempt(NamedTuple):
    """Rank zero's answer once the ranks' states have been compared."""

    id: CheckpointId
    job_id: str
    split: Split


class _Shard(NamedTuple):
    """One rank's part of an attempt. It refers to no live object, except through `write_files`."""

    write_files: Callable[[Store], list[ShardFile]]
    own_tensors: dict[str, tuple[str, tuple[int, ...]]]
    own_values: dict[str, Tree]
    shared_values: dict[str, Tree]
    size: int


class Saver:
    """`job` answers on rank zero only."""

    def __init__(
        self,
        ranks: Ranks,
        background: Ranks,
        run: Store,
        job: Callable[[], Job],
        staging: Staging,
        report: Reporter,
        describe: Callable[[], tuple[dict[str, Any] | None, Provenance]],
    ) -> None:
        self._ranks, self._background, self._run, self._job = ranks, background, run, job
        self._report, self._describe = report, describe
        self._staging = staging
        self._planned: tuple[Outline, Orders] | None = None
        self._share: tuple[object, Share] | None = None
        self._plan: Plan | None = None  # on rank zero
        self._expected_bytes: list[int] = []

    def begin(self, state: Mapping[str, Any], step: int, metrics: object, *, stage: bool) -> Callable[[], CheckpointId]:
        """Capture the state and agree on it. The returned function writes and commits, on any thread.

        With `stage` it works from a copy; without, the state must stay as it is until it returns.
        """
        started = time.monotonic()
        capture = Capture()
        notes: list[Any] = []

        def look() -> bytes | None:
            nonlocal capture
            capture = LiveState(state).capture()
            if self._ranks.rank == 0:
                notes.extend((plain_metrics(metrics), *self._describe()))
            synchronize([tensor.held.local for tensor in capture.tensors.values()])
            if self._planned is None or self._planned[0] != Outline.of(capture):
                return None
            return digests_of(capture, self._planned[1], thorough=False)

        def decide(digests: list[Any]) -> _Attempt | None:
            if self._plan is None or None in digests:
                return None
            split, self._expected_bytes = self._plan.split(digests)
            return _Attempt(*self._job().begin(step), split)

        attempt = self._ranks.agree(look, decide) or self._replan(capture, decide)
        # A failure from here on reaches the other ranks with the outcome of their writes.
        try:
            shard = self._shard(capture, attempt.split, stage)
        except Exception as error:
            shard = _Shard(_raiser(error), {}, {}, {}, 0)
        else:
            if stage:
                self._report(
                    Event("staged", step, self._run.url_of(attempt.id.folder), shard.size, time.monotonic() - started)
                )
        return lambda: self._write_and_commit(attempt, shard, notes, started)

    def _replan(self, capture: Capture, decide: Callable[[list[Any]], _Attempt | None]) -> _Attempt:
        self._planned = self._share = None
        outline = Outline.of(capture)

        def plan(outlines: list[Outline]) -> Orders:
            self._plan = Plan(outlines)
            return self._plan.orders

        orders = self._ranks.agree(lambda: outline, plan)
        attempt = self._ranks.agree(lambda: digests_of(capture, orders, thorough=True), decide)
        self._planned = outline, orders  # only now: replicas that failed the check get the whole check again
        assert attempt is not None
        return attempt

    def _shard(self, capture: Capture, split: Split, stage: bool) -> _Shard:
        assert self._planned is not None
        rank, orders = self._ranks.rank, self._planned[1]
        own = {key for key, number in split.per_rank_tensors.items() if split.sources[number][rank] == rank}
        if self._share is None or self._share[0] != (split.per_rank_tensors.keys(), own):
            share = Share(rank, capture, orders, split.per_rank_tensors, own)
            self._share = (split.per_rank_tensors.keys(), own), share
        share = self._share[1]
        tensors = share.tensors(capture)
        span_bytes: Callable[[int], memoryview]
        workers = self._run.writers
        if stage:
            span_bytes = self._staging.stage(share.files, tensors).__getitem__
        else:
            spans = [span for file in share.files for span in file.spans]
            workers = workers if all(map(is_flat, tensors)) else min(workers, _WRITERS_THAT_COPY)

            def span_bytes(number: int) -> memoryview:
                return bytes_of(tensors[spans[number].index], spans[number].start, spans[number].size)

        own_values, shared_values = {}, {}
        for key, value in capture.values.items():
            if key not in split.per_rank_values:
                if orders.value_writers[key] == rank:
                    shared_values[key] = value.tree
            elif split.sources[split.per_rank_values[key]][rank] == rank:
                own_values[key] = value.tree
        own_tensors = {key: (capture.tensors[key].dtype, capture.tensors[key].held.shape) for key in sorted(own)}
        return _Shard(
            lambda folder: write_share(folder, share, span_bytes, workers),
            own_tensors,
            own_values,
            shared_values,
            share.size,
        )

    def _write_and_commit(self, attempt: _Attempt, shard: _Shard, notes: list[Any], started: float) -> CheckpointId:
        ranks, found = self._background, attempt.id
        folder = self._run.child(found.folder)
        written: list[tuple[ShardReport, dict[str, Tree]]] = []

        def write() -> tuple[ShardReport, dict[str, Tree]]:
            files = shard.write_files(folder)
            identity = ranks.rank, found.step, found.generation, found.attempt, attempt.job_id
            return write_receipt(
                folder, Receipt(*identity, files, shard.own_tensors, shard.own_values)
            ), shard.shared_values

        def announce(size: int) -> None:
            self._report(Event("committed", found.step, folder.url, size, time.monotonic() - started))

        def commit() -> int:
            assert self._plan is not None
            contents: Contents = self._plan.contents(attempt.split, [values for _, values in written])
            metrics, config, provenance = notes
            reports = [report for report, _ in written]
            summary = self._job().commit(
                found, contents, reports, self._expected_bytes, metrics=metrics, config=config, provenance=provenance
            )
            announce(summary.bytes)
            self._job().tidy()
            return summary.bytes

        try:
            ranks.agree(write, written.extend, slow=True)
            size = ranks.lead(commit)
        except CheckpointError as error:
            self._staging.release()  # a write that timed out may still be reading from it
            if not isinstance(error, RankLostError):
                ranks.lead(lambda: self._job().after_failure())
            raise
        if ranks.rank != 0:
            announce(size)
        return found


def plain_metrics(metrics: object) -> dict[str, Metric]:
    """A metric that is no scalar is left out: it must not cost the checkpoint."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise UsageError(f'metrics must be a dict such as {{"loss": 0.5}}, not {type(metrics).__name__}.')
    plain: dict[str, Metric] = {}
    for name, value in metrics.items():
        if hasattr(value, "item") and math.prod(getattr(value, "shape", (2,))) == 1:
            value = value.item()
        if value is None or isinstance(value, bool):
            plain[_text(name)] = value
        elif isinstance(value, str):
            plain[_text(name)] = _text(value)
        elif isinstance(value, int) and abs(value) < 2**63:
            plain[_text(name)] = int(value)
        elif isinstance(value, float) or (isinstance(value, numbers.Real) and value < 1e308 and not value <= -1e308):
            plain[_text(name)] = float(value)
        else:
            log.warning("The metric %r is a %s, not a scalar, and is not stored.", name, type(value).__name__)
    return plain


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _raiser(error: Exception) -> Callable[[Store], list[ShardFile]]:
    def fail(folder: Store) -> list[ShardFile]:
        raise error

    return fail
