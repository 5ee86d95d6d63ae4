"""Which checkpoints may share a file, and the cloning of one. A job and a copy follow the same rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dist_ckpt.errors import MissingFileError, StorageError
from dist_ckpt.events import log
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.retention import Keep
from dist_ckpt.storage import Store

MAX_ORIGINS = 4  # how many nearby checkpoints are searched for a file
_CLONE_SECONDS = 30.0


class CloneRules(NamedTuple):
    """Links share damage, so a checkpoint shares no file with the one that a restore would fall back to."""

    keep: Keep
    is_hurried: bool = False  # a job that is being preempted reads nothing back

    @staticmethod
    def of_copy(keep: Keep, source_every: int | None) -> CloneRules:
        return CloneRules(Keep(keep.last, keep.every or source_every))

    def stands_alone(self, step: int) -> bool:
        return bool(self.keep.every and step % self.keep.every == 0)

    def rivals(
        self, step: int, others: Iterable[CheckpointId], is_commit: Callable[[CheckpointId], bool] = lambda _: True
    ) -> Iterator[CheckpointId]:
        """Those that a checkpoint must share nothing with: `others` up to the first commit of another step."""
        for other in others if self.keep.last != 1 else ():
            yield other
            if other.step != step and is_commit(other):
                return


class Cloner:
    """Fills one folder from others of its run. It gives up at the store's first failure, which may have been slow."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder.with_deadline(_CLONE_SECONDS)
        self.refusal = ""

    def clone(self, origin: CheckpointId, origin_name: str, name: str) -> bool:
        """False if the file has to be written. A clone's bytes are not checked here."""
        if self.refusal:
            return False
        try:
            self.folder.parent().clone(f"{origin.folder}/{origin_name}", f"{self.folder.name}/{name}")
        except MissingFileError:  # retention came first
            return False
        except StorageError as error:
            self.refusal = str(error)
            log.debug("Files are written instead of cloned: %s", error)
            return False
        return True
