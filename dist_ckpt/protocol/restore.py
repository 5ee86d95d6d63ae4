"""The order of a restore: choose, check, read, agree, and only then apply."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    DivergedError,
    PartialRestoreError,
)
from dist_ckpt.events import Event, Reporter, TierName
from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.group import Group, require_same
from dist_ckpt.protocol.local.inventory import Inventory
from dist_ckpt.protocol.local.tier import LocalTier
from dist_ckpt.run.local_history import LocalHistory, agrees_with, base_of
from dist_ckpt.run.places import Places
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import Search
from dist_ckpt.run.view import Which
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.foreign.checkpoint import ForeignCheckpoint
from dist_ckpt.sources.foreign.finding import Found, find_foreign
from dist_ckpt.sources.readable import Readable
from dist_ckpt.storage import Store


class Loader(ABC):
    """One rank's part of a restore. Nothing before `overwrite` may change a live object."""

    request: str  # what was asked for, which must be the same on all ranks
    wants_all: bool  # whether no `only` was given
    reads_back: bool
    bytes_read = 0
    is_altered = False  # whether names or shapes were changed on the way; the same on all, once `read` has been called
    shares = False  # whether any ranks pass on what they read; the same on all, once `read` has been called

    @abstractmethod
    def streams(self) -> dict[str, Any]:
        """How each random stream looks now, which tells the ranks that share one."""

    @abstractmethod
    def check(self, checkpoint: Readable, streams: dict[str, list[Any]]) -> Any:
        """Returns the differences between the checkpoint and this rank's state."""

    @abstractmethod
    def judge(self, findings: list[Any]) -> Any:
        """On the leader: refuse the ranks' differences, or join them."""

    @abstractmethod
    def read(self, verdict: Any) -> None:
        """Fetch and verify this rank's part. The verdict is what `judge` returned."""

    def share(self, is_live: bool) -> None:  # noqa: B027
        """Pass the new tensors, or the live ones, on to the ranks that need the same."""

    @abstractmethod
    def build(self) -> None:
        """Make the Python values, and check them."""

    @abstractmethod
    def overwrite(self) -> None:
        """Fill the live tensors."""

    @abstractmethod
    def apply(self) -> None:
        """Hand each object its state."""

    @abstractmethod
    def read_back(self) -> None: ...

    @abstractmethod
    def covers(self, checkpoint: Readable) -> bool:
        """Whether every object of the checkpoint was asked for."""


class _Offer(NamedTuple):
    """The leader's choice. The manifest comes along, so that the ranks need not all fetch it."""

    skipped: list[Event]
    store: int = 0
    folder: str = ""
    manifest: bytes | None = None
    foreign: Found | None = None  # another tool's files, in place of a manifest
    local: Summary | None = None  # or a checkpoint on the nodes; with none of the three, there is no checkpoint
    base: Summary | None = None  # the newest in the places that `local` descends from


class Restore:
    """From the job's own places and nodes, or from `source`. `prepare` and `apply` belong in its `with` block."""

    def __init__(
        self,
        group: Group,
        coordinator: Coordinator,
        loader: Loader,
        report: Reporter,
        which: Which,
        source: Store | None,
        local: LocalTier | None,
    ) -> None:
        self._group, self._coordinator, self._loader, self._report = group, coordinator, loader, report
        self._which, self._source = which, source
        # A script that names its own run as the source must not miss newer work in the backup.
        self._is_own = source is None or (which == "latest" and source.url == coordinator.run.url)
        self._stores = [source] if source and not self._is_own else coordinator.settings.stores
        self._is_plain = source is None and which == "latest"
        self._handoff = coordinator.settings.handoff if self._is_plain and loader.wants_all else None
        self._started = self._stores[0].runtime.monotonic()
        self._places: Places | None = None  # on the leader
        self._search: Search | None = None  # on the leader
        self._local = local if self._is_own and which != "best" else None
        self._nodes: Inventory | None = None
        self._rollback: int | None = None  # on the leader: the step that `resume` wants the job to go back to
        self._offer = _Offer([])
        self.checkpoint: Readable
        self.tier: TierName = "location"  # where that is
        self.skipped: list[Event] = []
        self.verdict: Any = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if self._nodes:
            self._nodes.close(is_in_step=kind is None or issubclass(kind, CheckpointError))

    @property
    def base(self) -> Summary | None:
        return self._offer.base

    @property
    def seen_on_node(self) -> list[CheckpointId]:
        return self._nodes.seen if self._nodes else []

    def prepare(self) -> bool:
        """Find a checkpoint that every rank has verified. False if there is none at all."""
        group, damage = self._group, None
        streams = group.decide(_compare_requests, self._describe)
        if self._local and (history := group.on_leader(LocalHistory.read, self._coordinator.run.store)):
            self._nodes = Inventory(group, self._local, history)
        while True:
            self._offer = offer = group.on_leader(self._choose, damage)
            for event in [event for event in offer.skipped if event not in self.skipped]:
                self.skipped.append(event)
                self._report(event)
            if not (offer.manifest or offer.foreign or offer.local):
                return False
            try:
                self._load(offer, streams)
            except CorruptCheckpointError as error:
                if offer.foreign:  # there is nothing to fall back to
                    raise
                damage = str(error)
                if offer.local and self._nodes and self._nodes.drop_unsound(offer.local):
                    damage = None  # the other copies get their turn
            else:
                self.tier = "local" if offer.local else self._coordinator.settings.tier_of(self.checkpoint)
                return True

    def _load(self, offer: _Offer, streams: dict[str, list[Any]]) -> None:
        group, loader = self._group, self._loader
        self.verdict = group.decide(loader.judge, self._check, offer, streams)
        group.gather(loader.read, self.verdict, slow=True)
        if loader.shares:  # a step of its own, as a relay does not wait for a rank whose store is slow
            group.gather(loader.share, False, slow=True)
        group.gather(loader.build)  # after this, and not before, every rank knows that every rank can go on

    def apply(self) -> None:
        group, loader, checkpoint = self._group, self._loader, self.checkpoint
        try:
            group.gather(loader.overwrite, slow=True)  # load hooks may run collectives, so all tensors come first
            if loader.shares:
                group.gather(loader.share, True, slow=True)
            group.gather(loader.apply)
            if loader.reads_back:
                group.gather(loader.read_back, slow=True)
        except CheckpointError as error:
            raise PartialRestoreError(
                f"{error} The state is now partly restored, so saves are refused until a restore succeeds."
            ) from error
        seconds = self._stores[0].runtime.monotonic() - self._started
        step = checkpoint.summary.step
        self._report(Event("restored", step, checkpoint.url, loader.bytes_read, seconds, tier=self.tier))

    def hand_over(self, summary: Summary | None) -> None:
        """On the leader: the job goes on from what was restored."""
        coordinator, run = self._coordinator, self._coordinator.run.store
        places = self._places if self._is_own else None
        skipped = [event for event in self.skipped if event.tier != "local"]  # lost nodes are like any other crash
        if summary and places and self._offer.local:
            is_behind = any(event.step > summary.step for event in skipped)
            coordinator.continue_from_nodes(summary, self.base, places, on_purpose=self._which != "latest" or is_behind)
        else:
            coordinator.continue_from(summary, places, on_purpose=not self._is_plain or bool(skipped))
        folders = (event.location.removeprefix(f"{run.url}/") for event in skipped)
        coordinator.housekeeper.damaged.update(filter(None, map(CheckpointId.parse, folders)))
        if self._handoff and self._handoff.step is not None:
            coordinator.branch.rollback = self._handoff.step

    def _describe(self) -> tuple[str, dict[str, Any]]:
        return f"{self._which!r} from {self._stores[0].url}, {self._loader.request}", self._loader.streams()

    def _choose(self, damage: str | None) -> _Offer:
        nodes = self._nodes
        if self._search is None:
            if foreign := self._find_foreign():
                return _Offer([], foreign=foreign)
            self._search = self._begin_search()
        elif damage is not None and nodes and self._offer.local:
            nodes.reject(self._offer.local, damage)
        elif damage is not None:
            self._search.reject(CorruptCheckpointError(damage))
        try:
            checkpoint = self._search.next()
        except (CorruptCheckpointError, CheckpointNotFoundError):
            if offer := self._choose_on_nodes(None):
                return offer
            raise
        offer = self._choose_on_nodes(checkpoint) or self._choose_stored(checkpoint)
        if nodes and not offer.local and self._is_plain:
            nodes.warn_if_unused(f"this job resumes from {checkpoint.url}" if checkpoint else "this job starts afresh")
        return offer

    def _begin_search(self) -> Search:
        self._places = places = self._open_places()
        if self._handoff:
            self._rollback = self._handoff.steer(places, [store.url for store in self._stores])
        self._is_plain &= self._rollback is None
        return Search(places, self._which if self._rollback is None else self._rollback)

    def _choose_on_nodes(self, stored: Checkpoint | None) -> _Offer | None:
        """One that is at least as new as `stored`, which the places offer."""
        if not (self._nodes and self._places):
            return None
        view = self._places.view()

        def is_wanted(local: Summary) -> bool:
            if self._handoff and self._rollback is not None and not self._handoff.is_obeyed_by(local):
                return False
            is_new = stored is None or local.id >= stored.summary.id
            if stored and self._which != "latest" and local.id == stored.summary.id:
                return False  # whoever names a step may keep `Restored.location`, and local folders do not last
            return is_new and self._which in ("latest", local.step) and agrees_with(local, view)

        local = self._nodes.offer(is_wanted)
        if local is None:
            return None
        base = base_of(local, view) or base_of(local, self._places.view(whole=True))
        return _Offer(self._all_skipped(), local=local, base=base)

    def _choose_stored(self, checkpoint: Checkpoint | None) -> _Offer:
        skipped = self._all_skipped()
        if checkpoint is None:
            assert self._places is not None
            if self._source or self._which != "latest":
                raise self._places.run.no_checkpoint()
            if self._coordinator.settings.start_over or self._places.require_new():
                return _Offer(skipped)
            return self._choose(None)
        urls, folder = [store.url for store in self._stores], checkpoint.folder
        if folder.url in urls:
            return _Offer(skipped, urls.index(folder.url), "", checkpoint.manifest_bytes)
        return _Offer(skipped, urls.index(folder.parent().url), folder.name, checkpoint.manifest_bytes)

    def _all_skipped(self) -> list[Event]:
        stored = map(self._coordinator.settings.placed, self._search.skipped if self._search else ())
        return [*(self._nodes.skipped if self._nodes else ()), *stored]

    def _find_foreign(self) -> Found | None:
        if self._source is None or len(self._stores) > 1:
            return None
        found = find_foreign(self._source)
        if found and self._which not in ("latest", found.catalog.step):
            raise CheckpointNotFoundError(
                f"{self._source.url} is one checkpoint, of step {found.catalog.step}. Leave out {self._which!r}."
            )
        return found

    def _open_places(self) -> Places:
        if self._source is None:
            return self._coordinator.places()
        if self._is_own:
            with contextlib.suppress(DivergedError):  # then the source is the user's choice between them
                places = self._coordinator.places()
                places.view()
                return places
        return Places(Run(self._source))

    def _check(self, offer: _Offer, streams: dict[str, list[Any]]) -> Any:
        self._stores[offer.store].vouch()
        if offer.foreign and self._source:
            self._source.vouch()
            self.checkpoint = ForeignCheckpoint(self._source, offer.foreign)
        elif offer.local and self._nodes:
            self.checkpoint = self._nodes.open(offer.local)
        else:
            self.checkpoint = Checkpoint(self._stores[offer.store].child(offer.folder), offer.manifest)
        return self._loader.check(self.checkpoint, streams)


def _compare_requests(described: list[tuple[str, dict[str, Any]]]) -> dict[str, list[Any]]:
    """Returns each random stream as every rank has it."""
    requests, streams = zip(*described, strict=True)
    require_same("restore alike")(requests)
    keys = {key for own in streams for key in own}
    return {key: [own.get(key, (-1 - rank, None)) for rank, own in enumerate(streams)] for key in keys}
