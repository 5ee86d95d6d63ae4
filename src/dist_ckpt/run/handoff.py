"""What `dist-ckpt resume` and the job that it starts tell each other, through the environment."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec

from dist_ckpt.errors import UsageError
from dist_ckpt.events import log
from dist_ckpt.run.catalog import Catalog
from dist_ckpt.run.history import History
from dist_ckpt.run.search import reachable
from dist_ckpt.storage import Store

VARIABLE = "DIST_CKPT_RESUME"


class Handoff(msgspec.Struct, frozen=True):
    run: str
    has_checkpoint: bool
    preempted_file: str = ""  # torchrun hides its workers' exit code, so they say it here
    step: int | None = None
    after_generation: int = 0  # a rollback to `step` counts as done only if a later generation did it

    @staticmethod
    def from_environment() -> Handoff | None:
        text = os.environ.get(VARIABLE)
        try:
            return msgspec.json.decode(text, type=Handoff) if text else None
        except msgspec.MsgspecError as error:
            raise UsageError(f"{VARIABLE} is for `dist-ckpt resume` to set; unset it. ({error})") from None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode(), "DIST_CKPT_RUN": self.run}

    def steer(self, stores: list[Store]) -> int | None:
        """For a job's run and backup: the step to roll back to, if any. Refuses a job that opened another run."""
        if any(self._is_about(store) for store in stores):
            return self.pending_step(reachable(stores))
        problem = f"`dist-ckpt resume` was given {self.run}, but the script uses {stores[0].url}."
        is_empty = not any(History([Catalog(store)]).newest_commits() for store in reachable(stores))
        if self.step is not None or (self.has_checkpoint and is_empty):
            raise UsageError(f"{problem} Give both the same location; the script can read it from DIST_CKPT_RUN.")
        log.warning("%s", problem)
        return None

    def _is_about(self, store: Store) -> bool:
        return store.url == self.run or (
            store.url.startswith("/") and Path(store.url).resolve() == Path(self.run).resolve()
        )

    def pending_step(self, stores: list[Store]) -> int | None:
        """The step to roll back to, unless the run's history has obeyed this request already."""
        if self.step is None:
            return None
        latest = History([Catalog(store) for store in stores]).latest_summary()
        obeyed = latest and latest.rollback == self.step and latest.generation > self.after_generation
        return None if obeyed else self.step

    def note_preempted(self, step: int | None) -> None:
        """None takes the note back: the job has started again."""
        with contextlib.suppress(OSError):
            if step is None:
                os.unlink(self.preempted_file)
            else:
                Path(self.preempted_file).write_text(str(step))
