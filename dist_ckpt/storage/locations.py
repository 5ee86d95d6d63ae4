"""From a location as people type it to a store."""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from dist_ckpt.errors import UsageError
from dist_ckpt.storage.base import Store
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.storage.urls import AZURE_SCHEMES, GCS_SCHEMES, Url, shown

Location = str | os.PathLike[str]

_LOCAL_SCHEMES = ("file", "local")
_CACHES = {"simplecache", "filecache", "blockcache", "cached"}
_EXTRAS = dict.fromkeys(GCS_SCHEMES, ("gcsfs", "gcs")) | dict.fromkeys(AZURE_SCHEMES, ("adlfs", "azure"))
_MANGLED_URL = re.compile(r"(s3a?|gc?s|az|abfss?|sftp|file):/?[^/]", re.IGNORECASE)


def open_store(location: Location, options: Mapping[str, Any] | None = None, deadline: float = 60.0) -> Store:
    """Touches no storage. `options` go to the fsspec driver; a local folder ignores them."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise UsageError(f"The location must be a path or a URL such as s3://bucket/run, not {location!r}.")
    url = Url.parse(text.strip())
    if url is None:
        if _MANGLED_URL.match(text):
            raise UsageError(
                f"{shown(text)!r} looks like a URL that lost a slash. Pass URLs as strings, not as Path objects."
            )
        return _local(text, deadline)
    options, rest = options or {}, url.authority + url.path
    if url.wrappers and not url.inner and set(url.wrappers.lower().split("::")[:-1]) <= _CACHES:
        # A cache would go on showing files that were replaced or deleted, so the store is reached directly.
        if url.protocol in _LOCAL_SCHEMES:
            return _local(rest, deadline)
        store = _remote(dataclasses.replace(url, wrappers=""), options.get(url.protocol, {}), deadline)
        store._prefix = url.wrappers + store._prefix
        return store
    if url.protocol in _LOCAL_SCHEMES and not url.wrappers:
        return _local(unquote(re.sub("^localhost/", "/", rest + url.inner)), deadline)
    return _remote(url, options, deadline)


def _local(path: str, deadline: float) -> Store:
    return LocalStore(os.path.abspath(os.path.expanduser(path)), deadline)


def _remote(url: Url, options: Mapping[str, Any], deadline: float) -> Store:
    """The drivers are imported late so that commands on local folders start at once."""
    protocol = None if url.wrappers else url.protocol
    if protocol in ("http", "https"):
        raise UsageError(
            "Write s3://bucket/run, gs://bucket/run or az://container/run. The server's address goes in "
            "AWS_ENDPOINT_URL, STORAGE_EMULATOR_HOST or AZURE_STORAGE_CONNECTION_STRING."
        )
    if protocol in ("s3", "s3a"):
        from dist_ckpt.storage.s3.store import S3Store

        parts = f"{url.authority}{url.path}{url.inner}".split("/")
        return S3Store("/".join(filter(None, parts)), options, deadline)
    for link in re.findall(r"(?:^|::)([\w+.-]+)(?=::|://)", url.wrappers + url.scheme + "://" + url.inner):
        _require_driver(link.lower())
    if protocol in GCS_SCHEMES and not url.inner:
        from dist_ckpt.storage.clouds.gcs import GcsStore

        return GcsStore(url, options, deadline)
    if protocol in AZURE_SCHEMES and not url.inner:
        from dist_ckpt.storage.clouds.azure import AzureStore

        return AzureStore(url, options, deadline)

    from dist_ckpt.storage.generic import FsspecStore

    return FsspecStore(url, options, deadline)


def _require_driver(protocol: str) -> None:
    import fsspec

    module, extra = _EXTRAS.get(protocol, ("", ""))
    try:
        importlib.import_module(module) if module else fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        advice = f' Install the {extra} extra: pip install ".[{extra}]" in dist_ckpt\'s folder.' if extra else ""
        raise UsageError(f"Cannot open {protocol}:// locations: {str(error).rstrip('.')}.{advice}") from error
