"""The coordinator's right to write to a run, kept from one `dcp.save` to the next.

Writers are short-lived, and a script may alternate between saves from its own process and from DCP's background
one. So a save takes over from whoever wrote last; only one that is overtaken while under way is fenced.
"""

from __future__ import annotations

import os
from collections.abc import Hashable

from dist_ckpt.errors import UsageError
from dist_ckpt.events import Reporter
from dist_ckpt.format.keys import DCP_INDEX
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.run.generations import highest_generation
from dist_ckpt.run.run import Run

_MAX_IDLE = 8  # a script with one path for each step never comes back to any
_idle: dict[Hashable, Coordinator] = {}
os.register_at_fork(after_in_child=_idle.clear)


def take_coordinator(settings: Settings, name: Hashable) -> Coordinator:
    """One that continues the run's latest checkpoint. Reusing the one kept under `name` keeps the lineage short."""
    run, idle = Run(settings.store), _idle.pop(name, None)
    view = run.view()
    if view.is_one_checkpoint:
        raise UsageError(f"{run.url} is one checkpoint, and is never written to. Give the folder above, or a new one.")
    if idle and view.head and idle.branch.head == view.head and idle.lease.generation == highest_generation(run.store):
        return idle
    if view.head and DCP_INDEX not in run.entry(view.head.id).open().contents.values:
        raise UsageError(f"{run.url} is a Checkpointer's run, which a StorageWriter must not continue. Give a new one.")
    coordinator = Coordinator(settings, Reporter())
    coordinator.open()
    coordinator.continue_from(view.head)
    return coordinator


def put_back(coordinator: Coordinator, name: Hashable) -> None:
    _idle[name] = coordinator
    for old in list(_idle)[:-_MAX_IDLE]:
        _idle.pop(old, None)
