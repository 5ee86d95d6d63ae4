"""The coordinator's right to write to a run, kept from one `dcp.save` to the next.

Writers are short-lived, and a script may alternate between saves from its own process and from DCP's background
one. So a save takes over from whoever wrote last; only one that is overtaken while under way is fenced.
"""

from __future__ import annotations

import os
from collections.abc import Hashable

from dist_ckpt.errors import UsageError
from dist_ckpt.events import Reporter
from dist_ckpt.integrations.dcp.index import INDEX
from dist_ckpt.run.catalog import Catalog, is_checkpoint_folder
from dist_ckpt.run.generations import highest_generation
from dist_ckpt.run.history import History
from dist_ckpt.run.job import Job
from dist_ckpt.run.retention import Keep
from dist_ckpt.storage import Store

_MAX_IDLE = 8  # a script with one path for each step never comes back to any
_idle: dict[Hashable, Job] = {}
os.register_at_fork(after_in_child=_idle.clear)


def take_job(run: Store, keep: Keep, settings: Hashable) -> Job:
    """A job that continues the run's latest checkpoint. Reusing one keeps the lineage short."""
    if is_checkpoint_folder(run):
        raise UsageError(f"{run.url} is one checkpoint, and is never written to. Give the folder above, or a new one.")
    job = _idle.pop(settings, None)
    latest = next((entry for entry in History([Run(run)]).newest_commits() if entry.summary), None)
    if job and latest and job.head == latest.summary and job.generation == highest_generation(run):
        return job
    if latest and INDEX not in latest.open().contents.values:
        raise UsageError(f"{run.url} is a Checkpointer's run, which a StorageWriter must not continue. Give a new one.")
    job = Job(run, keep=keep, report=Reporter())
    job.continue_from(latest.summary if latest else None)
    if job.claim() and job.generation > 1:
        job.after_failure()  # what a failed or killed save left may be the space that this one needs
    return job


def put_back(job: Job, settings: Hashable) -> None:
    _idle[settings] = job
    for old in list(_idle)[:-_MAX_IDLE]:
        _idle.pop(old, None)
