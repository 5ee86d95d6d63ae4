"""The mark by which a node that comes too late can tell a finished job from one that it cannot reach."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from dist_ckpt.errors import CheckpointError
from dist_ckpt.events import log
from dist_ckpt.launcher.script import Script
from dist_ckpt.run.generations import highest_generation
from dist_ckpt.run.secrets import redact_arguments
from dist_ckpt.storage import Store

_FOLDER = "finished"
_STORE_SECONDS = 30.0


@dataclass(frozen=True)
class FinishMark:
    """An empty file in the run, named after the job and the run's highest generation.

    Any job that trains on claims a higher generation, so the mark stops counting without being deleted.
    """

    store: Store
    job: str

    @staticmethod
    def of(store: Store, rendezvous_id: str | None, step: int | None, script: Script) -> FinishMark:
        """Another rendezvous id, rollback, argument or text of the script makes another job."""
        digest = hashlib.sha256(json.dumps([rendezvous_id, step, redact_arguments(script.arguments)]).encode())
        if os.path.isfile(script.arguments[0]):
            digest.update(Path(script.arguments[0]).read_bytes())
        return FinishMark(store.with_deadline(_STORE_SECONDS), digest.hexdigest()[:16])

    def leave(self) -> None:
        try:
            if name := self._name():
                self.store.put(f"{_FOLDER}/{name}", b"")
        except CheckpointError as error:
            log.warning("The job has finished, but a node that starts now will not know it: %s", error)

    def withdraw(self) -> None:
        """For a job that was run again, and failed before it claimed a generation."""
        with contextlib.suppress(CheckpointError):
            if self.is_there():
                self.store.delete(f"{_FOLDER}/{self._name()}")

    def is_there(self) -> bool:
        """False if the store cannot say."""
        with contextlib.suppress(CheckpointError):
            names = self.store.names(_FOLDER)
            return bool(names) and self._name() in names
        return False

    def _name(self) -> str | None:
        """None if no job has written to the run: then nothing would show that one has begun again."""
        generation = highest_generation(self.store)
        return f"{generation:06d}-{self.job}" if generation else None
