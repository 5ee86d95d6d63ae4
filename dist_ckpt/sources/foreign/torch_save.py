"""Files of `torch.save`. They store tensors uncompressed, so each rank can read its part where it lies."""

from __future__ import annotations

import io
import itertools
import struct
import zipfile
from typing import Any

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.sources.foreign.catalog import parsing
from dist_ckpt.sources.foreign.pickles import Pickle, Place
from dist_ckpt.sources.foreign.window import Window
from dist_ckpt.storage.buffers import KIB, MIB

_ZIP = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_RECORD_HEADER = struct.Struct("<4s22xHH")


def is_torch_save(head: bytes) -> bool:
    return head.startswith(_ZIP) or (head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head)


def read_torch_save(file: Window) -> Any:
    """What was saved, with a `FileTensor` for each tensor."""
    with parsing(file.url, "a file of torch.save"):
        head = file.fetch(0, min(32, file.size), 2 * KIB)
        if not is_torch_save(head):
            raise ValueError(f"it begins with {head!r}")
        return _read_zip(file) if head.startswith(_ZIP) else _read_legacy(file)


def _read_zip(file: Window) -> Any:
    with zipfile.ZipFile(file) as archive:  # type: ignore[call-overload]
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}

    def place(name: str) -> Place:
        record = records[name]
        if record.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedStateError(f"{file.url} has been compressed. Load it and save it again with torch.save.")
        mark, *lengths = _RECORD_HEADER.unpack(file.fetch(record.header_offset, _RECORD_HEADER.size))
        start = record.header_offset + _RECORD_HEADER.size + sum(lengths)
        if mark != _ZIP or start + record.file_size > file.size:
            raise ValueError(f"its record {name!r} is not where its directory says")
        return Place(file.name, file.start + start, record.file_size)

    def content(name: str) -> bytes:
        _, offset, size = place(name)
        return file.fetch(offset - file.start, size)

    if "byteorder" in records and content("byteorder") != b"little":
        raise _big_endian(file)
    pickled = Pickle(io.BytesIO(content("data.pkl")), file.url)
    names = [f"data/{key}" for key in pickled.storages]
    places = file.folder.map(place, names) if len(names) > 1 else list(map(place, names))
    if any(one.offset + one.size > other.offset for one, other in itertools.pairwise(sorted(places))):
        raise ValueError("its records overlap")
    if any(one.size != storage.size for one, storage in zip(places, pickled.storages.values(), strict=True)):
        raise ValueError("a record has another size than its tensor's storage")
    return pickled.value(dict(zip(pickled.storages, places, strict=True)))


def _read_legacy(file: Window) -> Any:
    """Before torch 1.6: five pickles, and then each storage after its length."""
    file.fetch(0, min(file.size, MIB))
    _, _, system, pickled, keys = (Pickle(file, file.url) for _ in range(5))
    if not system.value()["little_endian"]:
        raise _big_endian(file)
    places, end = {}, file.tell()
    for key in keys.value():
        places[key] = Place(file.name, file.start + end + 8, pickled.storages[key].size)
        end += 8 + places[key].size
    if end != file.size:
        raise ValueError(f"it has {file.size} bytes instead of {end}")
    return pickled.value(places)


def _big_endian(file: Window) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{file.url} is big-endian. Load it with torch.load on this machine and save it again."
    )
