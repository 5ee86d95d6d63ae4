"""What `dist-ckpt resume` and the job that it starts tell each other, through the environment."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

import msgspec

from dist_ckpt.errors import UsageError
from dist_ckpt.events import log
from dist_ckpt.format.manifest import Summary
from dist_ckpt.run.run import Run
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
    backup: str | None = None
    run_id: str | None = None

    @staticmethod
    def from_environment() -> Handoff | None:
        text = os.environ.get(VARIABLE)
        try:
            return msgspec.convert(json.loads(text), Handoff) if text else None
        except (ValueError, msgspec.MsgspecError) as error:
            raise UsageError(f"{VARIABLE} is for `dist-ckpt resume` to set; unset it. ({error})") from None

    def expecting(self, summary: Summary) -> Handoff:
        return msgspec.structs.replace(self, has_checkpoint=True, run_id=summary.run_id)

    def environment(self) -> dict[str, str]:
        backup = {"DIST_CKPT_BACKUP": self.backup} if self.backup else {}
        return {VARIABLE: json.dumps(msgspec.to_builtins(self)), "DIST_CKPT_RUN": self.run, **backup}

    def steer(self, stores: list[Store]) -> int | None:
        """For a job's run and backup: the step to roll back to, if any. Refuses a job that would miss the plan."""
        answering = reachable(stores)
        history = History([Run(store) for store in answering])
        lost_checkpoint = self.has_checkpoint and answering == stores and not history.newest_commits()
        if not any(_is_at(store, self.run) for store in stores):
            problem = f"`dist-ckpt resume` was given {self.run}, but the script uses {stores[0].url}."
            latest = history.latest_summary()
            is_copy = latest is not None and latest.run_id == self.run_id
            if self.step is not None or lost_checkpoint or is_copy:
                raise UsageError(f"{problem} Give both the same location; the script can read it from DIST_CKPT_RUN.")
            log.warning("%s", problem)  # a script may keep a second run
            return None
        if self.backup and not any(_is_at(store, self.backup) for store in stores):
            raise UsageError(
                f"`dist-ckpt resume` was given the backup {self.backup}, which the script does not use. "
                "Pass it as backup_to=; the script can read it from DIST_CKPT_BACKUP."
            )
        if lost_checkpoint:
            raise UsageError(
                f"`dist-ckpt resume` saw a checkpoint in {self.run}, and the job sees none. "
                "Check that both use the same server and credentials."
            )
        return self.pending_step(answering)

    def pending_step(self, stores: list[Store]) -> int | None:
        """The step to roll back to, unless the run's history has obeyed this request already."""
        if self.step is None:
            return None
        latest = History([Run(store) for store in stores]).latest_summary()
        obeyed = latest and latest.rollback == self.step and latest.generation > self.after_generation
        return None if obeyed else self.step

    def note_preempted(self, step: int | None) -> None:
        """None takes the note back: the job has started again."""
        with contextlib.suppress(OSError):
            if step is None:
                os.unlink(self.preempted_file)
            else:
                Path(self.preempted_file).write_text(str(step))


def _is_at(store: Store, url: str) -> bool:
    return store.url == url or (store.url.startswith("/") and Path(store.url).resolve() == Path(url).resolve())
