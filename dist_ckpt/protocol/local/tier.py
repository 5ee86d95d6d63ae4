"""The order of a local save."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection

import msgspec

from dist_ckpt.errors import CheckpointError, RankLostError
from dist_ckpt.events import Event, EventKind, Reporter
from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.protocol.background import BackgroundSave
from dist_ckpt.protocol.coordinator import Coordinator, LocalAttempt
from dist_ckpt.protocol.group import Group
from dist_ckpt.protocol.local.copies import PeerCopies
from dist_ckpt.protocol.local.nodes import NodeMap
from dist_ckpt.protocol.staging import Shard, Staged
from dist_ckpt.run.commit import Attempt, ShardReport, check_coverage
from dist_ckpt.tiers.node_folder import NodeFolder

_SLOW_FAILURE_SECONDS = 5.0
_REST_PER_SECOND_LOST = 20  # a disk that hangs then costs training a twentieth of its time at most


class LocalTier:
    """One rank's part in a job's local saves. Their failures are reported, and never raised.

    `group` serves whichever thread is saving or serving a restore. `spare` is saved from while an upload is in flight.
    """

    def __init__(self, coordinator: Coordinator, group: Group, spare: Shard, report: Reporter) -> None:
        settings = coordinator.settings
        assert settings.local_dir is not None
        self.group, self.spare, self.local_dir = group, spare, settings.local_dir
        self.nodes = NodeMap(group.decide(list, lambda: (settings.node, self.local_dir.url)))
        self.in_flight = BackgroundSave(self.local_dir.runtime)
        self._coordinator, self._report, self._runtime = coordinator, report, self.local_dir.runtime
        self._copies = PeerCopies(group, self.nodes)
        self._seen: Collection[CheckpointId] = ()
        self._shard: Shard | None = None
        self._rests_until = 0.0

    def continue_from(self, summary: Summary | None, seen: Collection[CheckpointId]) -> None:
        """Note a full restore. `summary` is None unless it came from the nodes.

        A claim follows before any save, and fails if there is a successor. So what was `seen` here is not one's.
        """
        self._seen = seen
        self._coordinator.local_line.restart(summary)

    def begin(self, step: int, metrics: object, beside: Attempt | None) -> LocalAttempt | None:
        """On the leader. None if this save is left out."""
        if self._runtime.monotonic() < self._rests_until:
            return None
        return self._coordinator.begin_locally(step, metrics, beside)

    def url_of(self, attempt: LocalAttempt) -> str:
        return NodeFolder(self.local_dir, attempt.subfolder).store.url_of(attempt.summary.id.folder)

    def start(self, staged: Staged, attempt: LocalAttempt) -> None:
        self._shard = staged.shard
        self.in_flight.start(attempt.summary.step, functools.partial(self._finish, staged, attempt))

    def is_using(self, shard: Shard) -> bool:
        """Whether the last save was started from it."""
        return shard is self._shard

    def release(self) -> None:
        self.spare.release()
        self._copies.release()
        self.group.close()

    def _finish(self, staged: Staged, attempt: LocalAttempt) -> str:
        found, node = attempt.summary.id, NodeFolder(self.local_dir, attempt.subfolder)
        url, started = self.url_of(attempt), self._runtime.monotonic()

        def announce(kind: EventKind, size: int = 0, detail: str = "") -> None:
            seconds = self._runtime.monotonic() - staged.started
            self._report(Event(kind, found.step, url, size, seconds, detail, tier="local"))

        try:
            size = self._save(staged, attempt, node)
        except CheckpointError as error:
            if (lost := self._runtime.monotonic() - started) > _SLOW_FAILURE_SECONDS:
                self._rests_until = self._runtime.monotonic() + _REST_PER_SECOND_LOST * lost
            elif not isinstance(error, RankLostError):  # then it may be whole, and is for the next job to judge
                with contextlib.suppress(CheckpointError):
                    self._sweep(node, found)  # the run itself may need the room
            announce("local_failed", detail=str(error))
        else:
            self._coordinator.local_line.committed(attempt.summary)
            announce("committed_locally", size)
        finally:
            staged.let_go()
        return url

    def _save(self, staged: Staged, attempt: LocalAttempt, node: NodeFolder) -> int:
        """Returns the checkpoint's bytes."""
        group, summary = self.group, attempt.summary
        folder, written = node.store.child(summary.id.folder), list[ShardReport]()

        def write() -> ShardReport:
            written.append(staged.write(folder, Attempt(summary.id, summary.job_id, is_local=True)))
            return written[0]

        def seal(_: object) -> tuple[bytes, int]:
            check_coverage(summary.id, reports, staged.division.planned_bytes)
            whole = msgspec.structs.replace(summary, world_size=len(reports), bytes=ShardReport.total(reports))
            return self._coordinator.manifest(whole, staged.contents(reports), reports), whole.bytes

        group.gather(staged.require_taken)
        # The sweep comes first, so that a node never holds more than two.
        group.gather(self._sweep, node, summary.id, summary.id, slow=True)
        reports = group.gather(write, slow=True)
        self._copies.exchange(folder, written[0])
        manifest, size = group.decide(seal, self._copies.confirm, slow=True)  # no manifest before every copy
        group.gather(self._as_keeper, node.publish, summary.id, manifest, slow=True)
        return size

    def _sweep(self, node: NodeFolder, attempt: CheckpointId, heir: CheckpointId | None = None) -> None:
        """A successor may be using the same folder, and its generation is higher."""
        newest = self._coordinator.local_line.newest

        def is_doomed(found: CheckpointId) -> bool:
            is_kept = newest is not None and found == newest.id
            return not is_kept and (found.generation <= attempt.generation or found in self._seen)

        self._as_keeper(node.sweep, is_doomed, heir)

    def _as_keeper(self, work: Callable[..., object], *arguments: object) -> None:
        if self.nodes.is_keeper(self.group.rank):
            work(*arguments)
