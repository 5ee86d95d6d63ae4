"""A run together with its backup: whose history leads, and when the two have parted."""

from __future__ import annotations

import contextlib
import os

from dist_ckpt.errors import CorruptCheckpointError, DivergedError, StorageError, UsageError
from dist_ckpt.events import log
from dist_ckpt.format.claim import read_claim
from dist_ckpt.format.manifest import job_tag
from dist_ckpt.format.names import PINS, CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.generations import highest_generation, shows_commits
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import ALL, RunView, Which
from dist_ckpt.storage import Store
from dist_ckpt.storage.local import LocalStore

BACKUP_PROBE_SECONDS = 20.0


class Places:
    """A run, and its backup if that answers. `last_seen` is what the backup held when it last did."""

    def __init__(self, run: Run, backup: Run | None = None, last_seen: RunView | None = None) -> None:
        self.run, self.backup, self._last_seen = run, backup, last_seen
        self.outage: StorageError | None = None
        self.views: list[RunView] = []  # of each place, from the last look
        self._has_warned = False
        if backup is not None:
            try:
                backup.store.with_deadline(BACKUP_PROBE_SECONDS).names()
            except StorageError as error:
                self.backup, self.outage = None, error

    @property
    def runs(self) -> list[Run]:
        return [self.run, self.backup] if self.backup else [self.run]

    def view(self, which: Which = "latest", *, whole: bool = False) -> RunView:
        """Both places, along the history that leads. If they have parted, only a step can choose between them."""
        depth = ALL if whole else which
        ours = self.run.view(depth)
        self.views = [ours]
        if self.outage and self._last_seen and self._last_seen.tip and not has_seen(ours, self._last_seen.tip):
            raise StorageError(
                f"The backup had {self._last_seen.tip.folder.url} a moment ago, which {ours.url} lacks, and now it "
                f"cannot be reached. Nothing was restored; try again. {self.outage}"
            )
        if self.backup is None or ours.is_one_checkpoint:
            return ours
        theirs = self.backup.view(depth)
        if ours.tip and theirs.tip and not has_seen(ours, theirs.tip) and not has_seen(theirs, ours.tip):
            ours = self.run.view(depth)  # a live job may have committed, and been copied, between the two looks
        self.views = [ours, theirs]
        require_same_run(ours, theirs)
        leader = self._leader(ours, theirs)
        if leader is None and not _can_choose(ours, theirs, which):
            raise diverged(ours, theirs)
        if leader is None:
            leader = theirs if _at_step(theirs, which) and not _at_step(ours, which) else ours
        return ours.joined(theirs, leader)

    def highest_generation(self) -> int:
        return max(highest_generation(run.store) for run in self.runs)

    def require_new(self) -> bool:
        """For places in which no checkpoint was found: refuse a fresh start if they have had one.

        False if one has arrived meanwhile.
        """
        shown = next((run for run in self.runs if shows_commits(run.store)), None)
        if shown is not None and not self.view().commits:
            raise CorruptCheckpointError(
                f"{shown.url} shows that this run has had checkpoints, but none is in "
                f"{' or '.join(run.url for run in self.runs)}. Bring them back, or give the location that has them. "
                "To begin again from nothing, use a new location, or pass start_over=True to the Checkpointer once."
            )
        return shown is None

    def _leader(self, ours: RunView, theirs: RunView) -> RunView | None:
        if theirs.tip is None or has_seen(ours, theirs.tip):
            return ours
        if ours.tip is None or has_seen(theirs, ours.tip):
            return theirs
        assert self.backup is not None
        winner, loser = (ours, theirs) if ours.tip.id > theirs.tip.id else (theirs, ours)
        if not outranks(winner, loser, self.run.store, self.backup.store):
            return None
        if not self._has_warned and winner.tip and loser.tip:
            self._has_warned = True
            log.warning(
                "%s is left behind: a later job went on without it, and has reached %s.",
                loser.tip.folder.url,
                winner.tip.folder.url,
            )
        return winner


def has_seen(view: RunView, other: Entry) -> bool:
    """Whether the view's newest checkpoint descends from `other`, or was made in knowledge of it."""
    if view.tip is None:
        return False
    store, found = view.tip.folder.parent(), other.id
    if view.line.ancestors.get(found.generation, (0, "known"))[1] == "" and not view.is_one_checkpoint:
        claim = read_claim(store, found.generation)  # the first release recorded no job in a lineage
        if claim and other.job not in ("", job_tag(claim.job_id)):
            return view.line.superseded.get((found.generation, other.job), 0) >= found.attempt
    if view.line.has_seen(found, other.job):
        return True
    # Nor did it record what a job had seen, but a checkpoint that is still there has been.
    is_there = not view.line.is_recorded and found < view.tip.id and found in view.ids
    return is_there and Run(store).entry(found).job == other.job


def may_supersede(source: RunView, other: Entry) -> bool:
    """Whether a copy of the source's newest checkpoint may follow `other`.

    The first release did not record a rollback. One is assumed if the same folder has had both jobs, and the later
    has reached the earlier one's step.
    """
    if has_seen(source, other):
        return True
    later = [generation for generation in source.line.ancestors if generation > other.id.generation]
    if source.tip is None or not later or source.tip.id.step < other.id.step:
        return False
    store = source.tip.folder.parent()
    successor = read_claim(store, min(later))
    return successor is not None and successor.ancestry is None and _has_claim(store, other)


def outranks(winner: RunView, loser: RunView, run: Store, backup: Store) -> bool:
    """Whether a later job went further, and the backup shows that it fenced the loser's job."""
    newer, older = winner.tip, loser.tip
    assert newer is not None and older is not None
    is_run = winner.url == run.url
    may_be_rollback = is_run and not winner.line.is_recorded
    if older.id.generation >= newer.id.generation or (older.id.step > newer.id.step and not may_be_rollback):
        return False
    return _has_claim(backup, older) and (_has_claim(run, older) or (is_run and _has_claim(backup, newer)))


def diverged(first: RunView, second: RunView) -> DivergedError:
    assert first.tip is not None and second.tip is not None
    return DivergedError(
        f"The histories in {first.url} and {second.url} have parted: one has reached step {first.tip.id.step} "
        f"({first.tip.folder.url}) and the other step {second.tip.id.step} ({second.tip.folder.url}), and neither "
        "job knew of the other's checkpoint. Nothing was changed. To choose one, give the job both places, as its "
        "location and its backup_to, and start it once with restore(source=THAT_FOLDER), or with "
        "`dist-ckpt resume --step N` if only one history has step N. "
        "Its next save supersedes the other. To keep both, give one of them another backup location."
    )


def require_same_run(first: RunView, second: RunView) -> None:
    if first.head and second.head and first.head.run_id != second.head.run_id:
        raise UsageError(
            f"{first.url} and {second.url} hold two different runs, which must not be mixed. "
            "Give each run a backup location of its own."
        )


def is_same_folder(first: Store, second: Store) -> bool:
    """Whether two local locations are one, through a link or a second mount."""
    if not (isinstance(first, LocalStore) and isinstance(second, LocalStore)):
        return False
    with contextlib.suppress(OSError):
        return os.path.samefile(first.root, second.root)
    return os.path.realpath(first.root) == os.path.realpath(second.root)


def require_two_places(source: Store, target: Store) -> None:
    """Two names may lead to one place, and one name to two. Only in one place does a mark show at both ends."""
    is_same = is_same_folder(source, target)
    if not is_same and sorted(source.names()) == sorted(target.names()) != []:
        owner = source.runtime.token(4)
        with pins.marking(target, CheckpointId(0, 0, 0), "hold", owner):
            is_same = any(name.endswith(owner) for name in source.names(PINS))
    if is_same:
        raise UsageError(
            f"{target.url} is where the checkpoints already are: it is {source.url}, perhaps under another name. "
            "A backup must be in another location."
        )


def _has_claim(store: Store, entry: Entry) -> bool:
    claim = read_claim(store, entry.id.generation)
    return claim is not None and job_tag(claim.job_id) == entry.job


def _at_step(view: RunView, step: Which) -> tuple[CheckpointId, str] | None:
    found = (entry for entry in view.commits if entry.id.step == step and view.line.includes(entry.id, entry.job))
    return next(((entry.id, entry.job) for entry in found), None)


def _can_choose(first: RunView, second: RunView, which: Which) -> bool:
    return isinstance(which, int) and len({_at_step(first, which), _at_step(second, which)} - {None}) == 1
