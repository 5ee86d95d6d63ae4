"""Finding a checkpoint that loads: past damaged ones, and beside a job whose retention is deleting."""

from __future__ import annotations

from collections.abc import Generator, Iterator

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    MissingFileError,
    StorageError,
    UsageError,
    require_int,
)
from dist_ckpt.events import Event, log
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.run.catalog import Catalog, Entry, is_checkpoint_folder
from dist_ckpt.run.choose import MAX_LISTINGS, is_deleted, no_checkpoint, require_step
from dist_ckpt.run.history import History
from dist_ckpt.storage import Store

BACKUP_PROBE_SECONDS = 20.0


def parse_which(which: object) -> str | int:
    if isinstance(which, str):
        if which not in ("latest", "best"):
            raise UsageError(f'Restore "latest", "best" or a step as an integer, not {which!r}.')
        return which
    return require_int("The step", which, 0)


def check_same_run(first: Store, second: Store) -> None:
    ids = [History([Run(store)]).latest_summary() for store in (first, second)]
    if ids[0] and ids[1] and ids[0].run_id != ids[1].run_id:
        raise UsageError(
            f"{first.url} and {second.url} hold two different runs, which must not be mixed. "
            "Give each run a backup location of its own."
        )


def _probe_backup(backup: Store) -> StorageError | None:
    try:
        backup.with_deadline(BACKUP_PROBE_SECONDS).names()
    except StorageError as error:
        return error
    return None


def reachable(stores: list[Store]) -> list[Store]:
    """A run, and its backup if that answers."""
    return [stores[0], *(backup for backup in stores[1:] if not _probe_backup(backup))]


class Search:
    """Call `next` for a checkpoint to try, and `reject` if it turns out to be damaged."""

    def __init__(self, location: Store, backup: Store | None, which: str | int) -> None:
        self.skipped: list[Event] = []
        self._location, self._backup, self._which = location, backup, which
        self._rejected: CorruptCheckpointError | None = None
        self._offers = self._offer()

    def next(self) -> Checkpoint | None:
        """None only if the run has no checkpoint at all."""
        return next(self._offers, None)

    def reject(self, error: CorruptCheckpointError) -> None:
        self._rejected = error

    def _offer(self) -> Iterator[Checkpoint]:
        if is_checkpoint_folder(self._location):
            checkpoint = Checkpoint(self._location)
            require_step(self._location, checkpoint.summary.step, self._which)
            yield checkpoint
            raise self._rejected or CheckpointError("The checkpoint was not used.")
        stores = [self._location]
        unreachable = _probe_backup(self._backup) if self._backup else None
        if unreachable:
            log.warning("The backup cannot be reached, so only %s is searched. %s", self._location.url, unreachable)
        elif self._backup:
            check_same_run(self._location, self._backup)
            stores.append(self._backup)
        yield from self._offer_from(stores)
        if self.skipped:
            causes = " ".join(event.detail for event in self.skipped[:5])
            what = "Every checkpoint" if self._which == "latest" else "The requested checkpoint"
            raise CorruptCheckpointError(
                f"{what} in {self._location.url} is damaged, and nothing was restored. {causes} "
                "`dist-ckpt verify --all` shows which checkpoints are sound."
            )
        if unreachable:
            raise StorageError(
                f"{self._location.url} has no checkpoint and its backup cannot be reached, so this may not be a "
                f"fresh run. {unreachable}"
            )

    def _offer_from(self, stores: list[Store]) -> Iterator[Checkpoint]:
        catalogs = [Run(store) for store in stores]
        earlier = None
        for _ in range(MAX_LISTINGS):
            history = History(catalogs)
            try:
                for entry in history.candidates(self._which):
                    if any(event.location == entry.folder.url for event in self.skipped):
                        continue
                    if history.was_overtaken():
                        break
                    if not (yield from self._try(entry)):
                        for catalog in catalogs:
                            catalog.forget(entry.id)
                        break
                else:
                    # A listing is no snapshot, so "nothing" is believed only when two agree.
                    if history.ids == earlier and not history.was_overtaken():
                        return
                    earlier = history.ids
            except CheckpointNotFoundError:
                if not history.was_overtaken():
                    raise
        raise _outrun(self._location)

    def _try(self, entry: Entry) -> Generator[Checkpoint, None, bool]:
        """Goes on only if the checkpoint did not load: True if it is damaged, False if retention took it."""
        try:
            checkpoint = entry.open()
        except MissingFileError:
            return False
        except CorruptCheckpointError as error:
            self._rejected = error
        else:
            yield checkpoint
        if is_deleted(entry.folder):
            return False
        self.skipped.append(Event("skipped", entry.id.step, entry.folder.url, detail=str(self._rejected)))
        return True


def newest_commits(catalog: Catalog) -> list[Entry]:
    """`History.newest_commits`, also beside a job whose retention is deleting."""
    for _ in range(MAX_LISTINGS):
        history = History([catalog])
        commits = history.newest_commits()
        if not history.was_overtaken():
            return commits
    raise _outrun(catalog.run)


def _outrun(run: Store) -> StorageError:
    return StorageError(
        f"Checkpoints in {run.url} are deleted faster than they can be read. "
        "Pin one, or raise the writing job's keep_last."
    )


def find_checkpoint(location: Store, which: str | int = "latest", backup: Store | None = None) -> Checkpoint:
    """The checkpoint that a restore would try first."""
    search = Search(location, backup, which)
    checkpoint = search.next()
    for event in search.skipped:
        log.warning("Skipped the damaged step %d: %s", event.step, event.detail)
    if checkpoint is None:
        raise no_checkpoint(location)
    return checkpoint
