"""What `dist-ckpt resume` and the job that it starts tell each other, through the environment."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from dist_ckpt.errors import UsageError
from dist_ckpt.events import log
from dist_ckpt.format.manifest import Summary
from dist_ckpt.run.places import Places
from dist_ckpt.run.view import RunView
from dist_ckpt.storage.urls import shown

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

    def environment(self, typed: Sequence[str] = ()) -> dict[str, str]:
        """The script needs the password or token of a URL that was `typed`, which no store's own `url` shows."""
        whole = {shown(text).strip().rstrip("/"): text for text in typed if shown(text) != text}
        places = {"DIST_CKPT_RUN": self.run, "DIST_CKPT_BACKUP": self.backup}
        given = {name: whole.get(url, url) for name, url in places.items() if url}
        return {VARIABLE: json.dumps(msgspec.to_builtins(self)), **given}

    def steer(self, places: Places, urls: list[str]) -> int | None:
        """The step to roll back to, if any. `urls` are the job's run and backup. Refuses a job that would miss it."""
        views = [run.view() for run in places.runs]
        lost_checkpoint = self.has_checkpoint and not places.outage and not any(view.commits for view in views)
        if not any(is_same_location(url, self.run) for url in urls):
            problem = f"`dist-ckpt resume` was given {self.run}, but the script uses {urls[0]}."
            is_copy = any(view.head and view.head.run_id == self.run_id for view in views)
            if self.step is not None or lost_checkpoint or is_copy:
                raise UsageError(f"{problem} Give both the same location; the script can read it from DIST_CKPT_RUN.")
            log.warning("%s", problem)  # a script may keep a second run
            return None
        if self.backup and not any(is_same_location(url, self.backup) for url in urls):
            raise UsageError(
                f"`dist-ckpt resume` was given the backup {self.backup}, which the script does not use. "
                "Pass it as backup_to=; the script can read it from DIST_CKPT_BACKUP."
            )
        if lost_checkpoint:
            raise UsageError(
                f"`dist-ckpt resume` saw a checkpoint in {self.run}, and the job sees none. "
                "Check that both use the same server and credentials."
            )
        return self.pending_step(views)

    def pending_step(self, views: list[RunView]) -> int | None:
        """The step to roll back to, unless the history in one of the run's places has obeyed this request already."""
        return None if any(view.head and self.is_obeyed_by(view.head) for view in views) else self.step

    def is_obeyed_by(self, summary: Summary) -> bool:
        return summary.generation > self.after_generation and summary.rollback == self.step

    def note_preempted(self, step: int | None) -> None:
        """None takes the note back: the job has started again."""
        with contextlib.suppress(OSError):
            if step is None:
                os.unlink(self.preempted_file)
            else:
                Path(self.preempted_file).write_text(str(step))


def is_same_location(used: str, planned: str) -> bool:
    return used == planned or (used.startswith("/") and Path(used).resolve() == Path(planned).resolve())
