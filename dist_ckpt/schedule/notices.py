"""Watching a cloud's metadata service for a preemption notice. Off unless asked for."""

from __future__ import annotations

from dataclasses import dataclass, field

from dist_ckpt.errors import UsageError, require_seconds
from dist_ckpt.events import log
from dist_ckpt.runtime import Runtime
from dist_ckpt.schedule.clouds import CLOUDS, UNREADABLE, Notice, Query

_STOP_AHEAD_SECONDS = 300.0
_UNSAVED_SECONDS = 120.0  # the most work to risk on a machine that may go at any moment
_SHORTEST_INTERVAL_SECONDS = 10.0


@dataclass(frozen=True)
class CloudNotice:
    """Tells a `Checkpointer` how to watch for a cloud's announcement that this machine will be preempted.

    A cloud announces a preemption on its metadata service before it sends any signal. Given a `CloudNotice` as
    `notice=`, the `Checkpointer` polls that service from one rank of each machine, and treats a notice like SIGTERM:
    `maybe_save` commits a checkpoint and raises `Preempted`. `notice="aws"` is short for `notice=CloudNotice("aws")`.

    An Azure event that is scheduled for later stops the job five minutes before its time. A notice that is already
    due when the job starts does not stop it, because the job would restart in a loop. `maybe_save` then saves at least
    every two minutes instead. If the service does not answer, one warning is logged and polling goes on.

    Args:
        cloud: The cloud that the job runs on: "aws", "gcp" or "azure".
        endpoint: The base URL of the metadata service, beginning with http:// or https://. By default it is the
            cloud's standard address.
        every_seconds: The pause between two polls, in seconds.

    Raises:
        UsageError: `cloud` is not one of the three names, `endpoint` is not such a URL, or `every_seconds` is not a
            positive number.

    Example:
        notice = CloudNotice("aws", every_seconds=5)
        with Checkpointer("s3://bucket/gpt", state, every_seconds=600, notice=notice) as ckpt:
            restored = ckpt.restore()
            for step in range(restored.step + 1 if restored else 1, 10_001):
                train_one_step()
                ckpt.maybe_save(step)
    """

    cloud: str
    endpoint: str | None = field(default=None, kw_only=True)
    every_seconds: float = field(default=2.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.cloud not in CLOUDS:
            raise UsageError(f'The cloud must be "aws", "gcp" or "azure", not {self.cloud!r}.')
        if self.endpoint is not None and not str(self.endpoint).startswith(("http://", "https://")):
            raise UsageError(f"The endpoint must be a URL such as http://127.0.0.1:8080, not {self.endpoint!r}.")
        require_seconds("every_seconds", self.every_seconds)


@dataclass
class _Feed:
    """One query to the service. Each has its own state, so that one that fails hides nothing of another's."""

    query: Query
    shown: list[Notice] = field(default_factory=list)  # the last answer, which stands while the service is down
    old: set[str] | None = None  # the notices that were due at the first answer, and still are


class NoticeWatch:
    """A notice stops the job when it becomes due. One that is due from the start only makes the job save often.

    Obeying that one would restart the job in a loop until the machine is gone.
    """

    def __init__(self, notice: CloudNotice, runtime: Runtime) -> None:
        queries, usual = CLOUDS[notice.cloud]
        self.received = False
        self._notice, self._runtime = notice, runtime
        self._feeds = [_Feed(query) for query in queries((notice.endpoint or usual).rstrip("/"))]
        self._stopped = runtime.latch()
        self._has_warned = False
        self._look()
        runtime.spawn(self._watch, "notice")

    def stop(self) -> None:
        self._stopped.set()

    def urges_save(self, unsaved_seconds: float) -> bool:
        """Whether to save and train on. Saves come closer together as an announced end nears.

        So a job whose save takes longer than the time that a stop allows still has a recent checkpoint.
        """
        now = self._runtime.time()
        ends = [notice.ends_at for feed in self._feeds for notice in feed.shown]
        limits = [max(end - now, _SHORTEST_INTERVAL_SECONDS) for end in ends if end is not None and end > now]
        if any(feed.old for feed in self._feeds):
            limits.append(_UNSAVED_SECONDS)
        return any(unsaved_seconds >= limit for limit in limits)

    def _watch(self) -> None:
        while not self.received and not self._stopped.wait(self._notice.every_seconds):
            self._look()

    def _look(self) -> None:
        for feed in self._feeds:
            known = {notice.name for notice in feed.shown}
            if not self._poll(feed) and feed.old is None:
                continue
            due = {notice.name for notice in feed.shown if self._is_due(notice)}
            feed.old = due if feed.old is None else feed.old & due
            for name in {notice.name for notice in feed.shown} - known:
                if name in feed.old:
                    log.warning("This machine already shows a preemption notice (%s). The job will save often.", name)
                elif name not in due:
                    log.warning("This machine will go down (%s). The job will stop five minutes before.", name)
            if due - feed.old:
                self.received = True

    def _is_due(self, notice: Notice) -> bool:
        if notice.ends_at is None or not notice.may_be_far:
            return True
        return notice.ends_at - self._runtime.time() <= _STOP_AHEAD_SECONDS + self._notice.every_seconds

    def _poll(self, feed: _Feed) -> bool:
        try:
            feed.shown = feed.query()
        except UNREADABLE as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("Cannot read %s's preemption notice, and will keep trying: %r", self._notice.cloud, error)
            return False
        return True
