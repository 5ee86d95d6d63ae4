"""What a job was told to do with its run."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dist_ckpt.errors import UsageError, require_seconds
from dist_ckpt.events import Event, TierName
from dist_ckpt.format.manifest import BestRule, Provenance
from dist_ckpt.run.handoff import Handoff
from dist_ckpt.run.places import is_same_folder
from dist_ckpt.run.provenance import current_provenance, flatten_config
from dist_ckpt.run.retention import Best, Keep, rule_of
from dist_ckpt.sources.readable import Readable
from dist_ckpt.storage import Location, Store, open_store
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.storage.recycling import RecyclingStore

_STORAGE_SHARE_OF_TIMEOUT = 0.8  # a silent store is then reported as such, before its rank looks silent
_LOCAL_SECONDS = 60.0  # the most for one call to a node's own disk


class Settings(NamedTuple):
    store: Store
    keep: Keep = Keep()
    best_rule: BestRule | None = None
    start_over: bool = False
    config: dict[str, Any] | None = None
    backup: Store | None = None
    backup_keep: Keep = Keep()
    backup_timeout: float = 0.0
    storage_options: Mapping[str, Any] | None = None
    handoff: Handoff | None = None
    provenance: Callable[[], Provenance] = current_provenance
    incremental: bool = False
    local_dir: Store | None = None
    node: str = ""

    @staticmethod
    def checked(options: Mapping[str, Any]) -> Settings:
        """From `Checkpointer`'s arguments, by name."""
        best, timeout, wait = options["best"], options["timeout"], options["backup_timeout"]
        if not (best is None or isinstance(best, Best)):
            raise UsageError(f'best must be a dist_ckpt.Best, such as Best("val_loss", "min"), not {best!r}.')
        if not isinstance(options["incremental"], bool):
            raise UsageError(f"incremental must be True or False, not {options['incremental']!r}.")
        for_run, for_backup = options["storage_options"], options["backup_storage_options"]
        store = open_store(options["location"], for_run, timeout * _STORAGE_SHARE_OF_TIMEOUT)
        backup, backup_keep = None, Keep()
        if options["backup_to"] is not None:
            backup = open_store(options["backup_to"], for_run if for_backup is None else for_backup, store.deadline)
            if (backup.url == store.url and for_backup is None) or is_same_folder(store, backup):
                raise UsageError(f"backup_to must be another location than the run's, and both are {store.url}.")
            backup_keep = Keep.checked(options["backup_keep_last"], options["backup_keep_every"], "backup_")
        return Settings(
            store=store,
            keep=Keep.checked(options["keep_last"], options["keep_every"]),
            best_rule=rule_of(best) if best else None,
            start_over=options["start_over"],
            config=flatten_config(options["config"]),
            backup=backup,
            backup_keep=backup_keep,
            backup_timeout=timeout if wait is None else require_seconds("backup_timeout", wait),
            storage_options=for_run,
            handoff=Handoff.from_environment(),
            incremental=options["incremental"],
            local_dir=None if options["local_dir"] is None else _open_local_dir(options["local_dir"], store.deadline),
            node=os.environ.get("GROUP_RANK") or socket.gethostname(),
        )

    @property
    def stores(self) -> list[Store]:
        return [self.store, self.backup] if self.backup else [self.store]

    def placed(self, event: Event) -> Event:
        """The event with its tier, which the code that works on one store does not know."""
        if event.tier != "location":
            return event
        homes = (event.location, event.location.rpartition("/")[0])
        return dataclasses.replace(event, tier=self._tier(lambda store: store.url.rstrip("/") in homes))

    def tier_of(self, checkpoint: Readable) -> TierName:
        return self._tier(lambda store: store.url_of(checkpoint.summary.id.folder) == checkpoint.url)

    def _tier(self, holds: Callable[[Store], bool]) -> TierName:
        return "location" if holds(self.store) else "backup" if self.backup and holds(self.backup) else "source"

    def open_source(self, location: Location | None) -> Store | None:
        return None if location is None else open_store(location, self.storage_options, self.store.deadline)


def _open_local_dir(folder: Location, deadline: float) -> Store:
    """Its deadline is short, so that a rank whose disk hangs still answers its peer in time."""
    try:
        store = open_store(folder, None, min(_LOCAL_SECONDS, deadline / 3))
    except UsageError as error:
        raise UsageError(f"local_dir must be a folder on each node, such as /dev/shm/ckpt. {error}") from None
    if not isinstance(store, LocalStore):
        raise UsageError(f"local_dir must be a folder on each node, such as /dev/shm/ckpt, not {store.url}.")
    return RecyclingStore(store.root, store.deadline)
