"""What the stores behind fsspec's drivers have in common."""

from __future__ import annotations

import importlib.util
import random
import sys
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, cast

import fsspec

from dist_ckpt.errors import CheckpointError, StorageError, UsageError
from dist_ckpt.storage.base import Store
from dist_ckpt.storage.network import one_line
from dist_ckpt.storage.urls import SFTP_SCHEMES, Url, shown

Entries = dict[str, int | None]  # each name in a folder, with its size, or None if it is a folder itself

_FIRST_ANSWER_SECONDS = 10.0  # a silent endpoint that has never answered is most likely a mistyped one
_CLOUD_PACKAGES = ("gcsfs.", "google.auth.", "google.oauth2.", "google.api_core.", "adlfs.", "azure.", "msal.")


class DriverError(Exception):
    """The driver could not be set up. A missing key file must not pass for a missing checkpoint."""


class DrivenStore(Store):
    """Its root is the URL's literal path. The driver is set up by the first call, as that may take a connection."""

    def __init__(self, url: Url, options: Mapping[str, Any], deadline: float) -> None:
        url.check_password()
        super().__init__(url.prefix, url.root, deadline)
        self._url, self._options = url, {**options, "skip_instance_cache": True}

    @property
    def url(self) -> str:
        return self.url_of("")

    def url_of(self, path: str) -> str:
        is_bare = bool(self._url.authority)  # "gs://bucket", but "memory:///"
        return self._prefix + (self._full(path).rstrip("/") or ("" if is_bare else "/")) + shown(self._url.inner)

    def names(self, path: str = "") -> list[str]:
        entries = self._entries(path)
        if not entries and not path and self.root == self._url.root and any(mark in self.root for mark in "?#"):
            self._require_no_earlier_run()
        return list(entries)

    def sizes(self, path: str = "") -> dict[str, int]:
        return {name: size for name, size in self._entries(path).items() if size is not None}

    @abstractmethod
    def _entries(self, path: str) -> Entries:
        """Empty only if the store has said so, and its bucket exists."""

    def _require_no_earlier_run(self) -> None:
        """Version 0.1 let the driver drop or move parts of such a name. Its run must not be started afresh."""
        url = self._url
        if url.wrappers or url.inner or url.protocol in SFTP_SCHEMES:  # it could not open SFTP
            return
        base = url.base_of(fsspec.core.strip_protocol(url.for_driver))
        earlier = "/" + fsspec.core.strip_protocol(url.with_path(url.path)).removeprefix(base).rstrip("/")
        other = cast(DrivenStore, self._changed(earlier, self.deadline))
        if earlier != self.root and "generations" in other._entries(""):
            raise StorageError(
                f"{self.url} is empty, but earlier versions read that URL as {other.url}, which holds a run. "
                "Give that URL to continue it, or a name without ? and # for a new run."
            )

    def _silence(self, verb: str = "") -> float:
        """How long a connection may stall before another is tried."""
        is_first = verb == "list" and not self._contact.is_known
        return min(_FIRST_ANSWER_SECONDS if is_first else 60.0, self.deadline / 3)

    def _set_up_failure(self, error: Exception) -> Exception:
        cause = self._one_line(error)
        if isinstance(error, CheckpointError):
            return error
        if isinstance(error, ValueError | TypeError | ImportError) and not self._contact.is_known:
            return UsageError(f"Cannot open {self.url}: {cause}. Check the storage options.")
        return DriverError(cause)

    def _one_line(self, said: object) -> str:
        line = one_line(self._url.without_secrets(str(said)))
        return line or (type(said).__name__ if isinstance(said, Exception) else "")


def _another_random_module() -> Any:
    assert random.__spec__ and random.__spec__.loader
    module = importlib.util.module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(module)
    return module


_own_random = _another_random_module()


def spare_global_generator() -> None:
    """Give the clouds' libraries a `random` module of their own, as the global one belongs to the training run.

    They draw from it when they renew a token, which no option turns off. Putting its state back afterwards would
    undo the draws that the training thread has made meanwhile.
    """
    for name, module in sys.modules.copy().items():
        if name.startswith(_CLOUD_PACKAGES) and getattr(module, "__dict__", {}).get("random") is random:
            module.__dict__["random"] = _own_random
