"""What to keep, and how to delete the rest safely."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_ckpt.errors import StorageError, UsageError, require_int
from dist_ckpt.events import Event, log
from dist_ckpt.format.manifest import BestRule
from dist_ckpt.format.names import MANIFEST, CheckpointId, is_own_file
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.lease import check_fence
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import Line, line_of, rank_by_metric


@dataclass(frozen=True)
class Best:
    """Tells a `Checkpointer` to keep the checkpoints with the best value of a metric.

    The rule is stored with the run. A checkpoint whose metric is missing, NaN or infinite is saved, but never wins.

    Args:
        metric: The name of an entry in the `metrics` that you pass when you save.
        mode: "min" if a lower value is better, or "max" if a higher one is.
        keep: How many of the best checkpoints retention keeps.
        only_on_improvement: Makes `maybe_save` skip a due step whose metric is no better than the best so far.
            With no schedule, `maybe_save` then saves at every improvement.

    Raises:
        UsageError: The metric has no name, the mode is unknown, or `keep` is below 1.

    Example:
        with Checkpointer("runs/a", state, keep_last=2, best=Best("val_loss", "min")) as ckpt:
            ckpt.restore()
            ckpt.save(step, metrics={"val_loss": val_loss})
            ckpt.restore("best")
    """

    metric: str
    mode: str = "min"
    keep: int = 1
    only_on_improvement: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise UsageError(f"Best needs the name of a metric, not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise UsageError(f'The mode of Best is "min" or "max", not {self.mode!r}.')
        require_int("Best's keep", self.keep, 1)


def rule_of(best: Best) -> BestRule:
    return BestRule(best.metric, "min" if best.mode == "min" else "max", int(best.keep))


class Keep(NamedTuple):
    """The newest `last` steps (None keeps everything), and every step that is a multiple of `every`."""

    last: int | None = None
    every: int | None = None

    @staticmethod
    def checked(last: object, every: object, prefix: str = "") -> Keep:
        if every is not None and last is None:
            log.warning("%skeep_every has no effect without %skeep_last: everything is kept.", prefix, prefix)
        return Keep(
            None if last is None else require_int(f"{prefix}keep_last", last, 1),
            None if every is None else require_int(f"{prefix}keep_every", every, 1),
        )


def surplus(commits: Sequence[Entry], line: Line, keep: Keep) -> list[Entry]:
    """The commits, given newest first, that the policy lets go."""
    current = [entry.summary for entry in commits if entry.summary and entry.id in line]
    if keep.last is None or not current:
        return []
    newest_of_step = {summary.step: summary.id for summary in reversed(current)}
    recent = sorted(newest_of_step.values(), reverse=True)[: keep.last]
    kept = {commits[0].id, *recent}
    kept.update(found for step, found in newest_of_step.items() if keep.every and step % keep.every == 0)
    if rule := current[0].best_rule:
        kept.update(summary.id for summary in rank_by_metric(current, rule)[: rule.keep])

    def can_go(entry: Entry) -> bool:
        if entry.summary is None and not entry.is_damaged:
            return False  # a newer format, or a folder that someone renamed
        if entry.summary is not None and entry.summary.run_id != current[0].run_id:
            return False
        if entry.summary is not None and entry.id in line:
            return entry.id not in kept
        # Abandoned and damaged checkpoints take no place, and stay until `last` good ones are newer.
        return len(recent) == keep.last and entry.id < recent[-1]

    return [entry for entry in commits if can_go(entry)]


def choose_deletions(
    run: Run, keep: Keep, generation: int | None = None, spare: Collection[CheckpointId] = ()
) -> list[Entry]:
    """Surplus checkpoints and abandoned attempts, oldest first. `generation` is the caller's, if it is a job."""
    # The listing comes before the fence check: whatever a successor writes is then not in it.
    entries = run.entries()
    if generation is None:
        last_finished = run.highest_generation() - 1
    else:
        check_fence(run, generation)
        last_finished = generation
    commits = [entry for entry in entries if entry.committed]
    doomed = surplus(commits, line_of(commits), keep)
    doomed += [entry for entry in entries if not entry.committed and entry.id.generation <= last_finished]
    protected = pins.Marks(run.store).protected if doomed else set()
    return sorted((e for e in doomed if e.id not in protected and e.id not in spare), key=lambda entry: entry.id)


def apply_retention(
    run: Run,
    keep: Keep,
    report: Callable[[Event], object],
    generation: int | None = None,
    spare: Collection[CheckpointId] = (),
) -> list[StorageError]:
    """Delete what `choose_deletions` names. What fails is returned, and is chosen again next time."""
    pins.drop_dead_marks(run.store, pins.Marks(run.store), generation)
    failures = []
    patience = run.store.deadline / 2  # a silent store must cost one deadline, not one for each folder
    for entry in choose_deletions(run, keep, generation, spare):
        started = run.runtime.monotonic()
        try:
            freed = delete_entry(run, entry, pins.job_owner(generation) if generation else None)
        except StorageError as error:
            failures.append(error)
            patience -= run.runtime.monotonic() - started
            if patience < 0:
                break
            continue
        if freed is not None:
            detail = "" if entry.committed else "an attempt that was never committed"
            report(Event("deleted", entry.id.step, entry.folder.url, freed, run.runtime.monotonic() - started, detail))
    return failures


def delete_entry(run: Run, entry: Entry, owner: str | None = None) -> int | None:
    """Returns the bytes freed, or None if the folder was left alone."""
    store, folder = run.store, entry.folder
    run.forget(entry.id)
    if entry.committed:
        with pins.marking(store, entry.id, "deleting", owner):
            if entry.id in pins.Marks(run.store).protected:
                return None
            if store.remove_link(entry.id.folder):  # what it points to is not ours
                return 0
            # Durably first: a crash must not leave a manifest whose files are gone.
            folder.delete(MANIFEST)
            folder.sync()
    elif store.remove_link(entry.id.folder):
        return 0
    sizes = {name: size for name, size in folder.sizes().items() if is_own_file(name)}
    if MANIFEST in sizes:  # committed since the listing
        return None
    run.runtime.map(folder.delete, list(sizes), folder.writers)
    if sizes and not entry.committed:
        folder.delete(MANIFEST)  # a fenced job may have published it just now, over files that are gone
    store.remove_folder(entry.id.folder)
    return sum(sizes.values()) if sizes or entry.committed else None
