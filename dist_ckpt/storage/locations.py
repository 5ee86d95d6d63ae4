"""From a location as people type it to a store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from dist_ckpt.errors import UsageError
from dist_ckpt.storage.base import Store
from dist_ckpt.storage.local import LocalStore

Location = str | os.PathLike[str]

_URL = re.compile(r"((?:[\w+.-]+::)*[A-Za-z][\w+.-]*)://(.*)", re.DOTALL)
_MANGLED_URL = re.compile(r"(s3a?|gc?s|az|abfss?|file):/?[^/]", re.IGNORECASE)


def open_store(location: Location, options: Mapping[str, Any] | None = None, deadline: float = 60.0) -> Store:
    """Touches no storage. `options` go to the fsspec driver; a local folder ignores them."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise UsageError(f"The location must be a path or a URL such as s3://bucket/run, not {location!r}.")
    match = _URL.fullmatch(text.strip())
    if match is None:
        if _MANGLED_URL.match(text):
            raise UsageError(f"{text!r} looks like a URL that lost a slash. Pass URLs as strings, not as Path objects.")
        return _local(text, deadline)
    scheme, rest = match[1].lower(), match[2]
    if scheme in ("file", "local"):
        return _local(unquote(re.sub("^localhost/", "/", rest)), deadline)
    if scheme in ("http", "https"):
        raise UsageError("Write s3://bucket/run, and give the server's address in AWS_ENDPOINT_URL.")
    # The drivers are imported late so that commands on local folders start at once.
    if scheme in ("s3", "s3a"):
        from dist_ckpt.storage.s3.store import S3Store

        return S3Store("/".join(part for part in rest.split("/") if part), options or {}, deadline)

    import fsspec

    from dist_ckpt.storage.generic import FsspecStore

    settings = {**(options or {}), "use_listings_cache": False, "skip_instance_cache": True}
    try:
        filesystem, root = fsspec.core.url_to_fs(f"{scheme}://{rest}", **settings)
    except Exception as error:
        raise UsageError(f"Cannot open {scheme}:// locations: {error}") from error
    host = rest.partition("/")[0].rpartition("@")[2]  # without any password
    prefix = f"{scheme}://" if root.lstrip("/").startswith(host) else f"{scheme}://{host}"
    return FsspecStore(filesystem, prefix, root.rstrip("/") or "/", deadline)


def _local(path: str, deadline: float) -> Store:
    return LocalStore(os.path.abspath(os.path.expanduser(path)), deadline)
