"""Where a writer or reader points."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_ckpt.errors import UsageError
from dist_ckpt.storage import Location, Store, open_store
from dist_ckpt.storage.local import LocalStore

_DEADLINE_SECONDS = 300.0  # half of NCCL's default timeout, so that a silent store is reported as such


class Address:
    """Unlike a store it can be pickled, which DCP does to hand a writer to its background process."""

    def __init__(self, location: Location, options: Mapping[str, Any] | None) -> None:
        self.options = dict(options or {})
        store = open_store(location, self.options)
        self._location = store.url if isinstance(store, LocalStore) else location  # the process may change folder

    def open(self) -> Store:
        return open_store(self._location, self.options, _DEADLINE_SECONDS)

    @staticmethod
    def is_valid(location: Location) -> bool:
        try:
            open_store(location)
        except UsageError:
            return False
        return True
