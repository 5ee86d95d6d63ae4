"""A run and its backup, and how all their jobs treat them."""

from dataclasses import dataclass
from pathlib import Path

from tests.campaign.warmup import warm_options

RUN, BACKUP = "run", "backup"
KEEP_EVERY = 25


@dataclass(frozen=True)
class Place:
    run: str
    backup: str | None
    keep_last: int
    backup_keep_last: int
    ballast: Path | None  # where to write to fill the run's disk, if that is a small one
    break_order: bool

    @property
    def locations(self):
        return {RUN: self.run, BACKUP: self.backup} if self.backup else {RUN: self.run}

    def side_of(self, store):
        return RUN if store.url.startswith(self.run) else BACKUP


def is_s3(location):
    return location is not None and location.startswith("s3://")


def options_for(location):
    return warm_options() if is_s3(location) else {}


def folder_of(location):
    return location.rpartition("/")[2]
