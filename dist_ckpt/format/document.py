"""The envelope of every JSON file: a version, and a checksum of its own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import xxhash

from dist_ckpt.errors import CorruptCheckpointError, FormatVersionError, MissingFileError, UnsupportedStateError
from dist_ckpt.storage.buffers import MIB

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 256 * MIB

_VERSION = re.compile(rb'\s*\{\s*"version"\s*:\s*([0-9]{1,9})\s*[,}]')
_OPENING = b'{"version":%d,"checksum":"%s",'
_OPENING_BYTES = len(_OPENING % (FORMAT_VERSION, b"0" * 16))
_SEAL_AT = _OPENING.index(b",") - 1


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def seal(content: msgspec.Struct | dict[str, Any]) -> bytes:
    rest = msgspec.json.encode(content)[1:]
    if len(rest) + _OPENING_BYTES > MAX_DOCUMENT_BYTES:
        raise UnsupportedStateError(
            f"The state's Python values take {len(rest) // MIB} MiB as JSON, past the limit of "
            f"{MAX_DOCUMENT_BYTES // MIB} MiB. Keep bulk data in tensors or NumPy arrays, which have no limit."
        )
    return _OPENING % (FORMAT_VERSION, checksum(rest).encode()) + rest


def unseal(data: bytes, kind: type[T], where: str, *, before: bytes | None = None) -> T:
    """`before` is the text that opens the first field not in `kind`. What follows is checked but not parsed."""
    # The version comes first: a later format may compute its checksum differently, and must not pass for damage.
    version = _VERSION.match(data)
    rest = memoryview(data)[_OPENING_BYTES:]
    opening = _OPENING % (FORMAT_VERSION, checksum(rest).encode())
    # Only format 1's checksum leaves the version out, so one that matches shows that the digit is damaged.
    if version and int(version[1]) > FORMAT_VERSION and not data.startswith(opening[_SEAL_AT:], _SEAL_AT):
        raise FormatVersionError(
            f"{where} has format version {int(version[1])}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dist_ckpt."
        )
    if data[:_OPENING_BYTES] != opening:
        raise CorruptCheckpointError(f"{where} does not match its checksum.")
    try:
        if before and before in data:
            with contextlib.suppress(msgspec.MsgspecError):  # the same text may stand in an earlier field
                return msgspec.json.decode(data[: data.index(before)] + b"}", type=kind)
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise CorruptCheckpointError(f"{where} is nested too deeply.") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise CorruptCheckpointError(f"{where} is malformed: {error}.") from None


def read_twice(read: Callable[..., T], *arguments: Any, absent: bool = True) -> T:
    """One odd answer from a store is not believed: damage, and with `absent` a missing file, must show twice."""
    doubted = (CorruptCheckpointError, FormatVersionError, MissingFileError)
    with contextlib.suppress(*doubted if absent else doubted[:2]):
        return read(*arguments)
    return read(*arguments)
