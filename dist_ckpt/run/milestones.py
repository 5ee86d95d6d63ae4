"""Milestones on storage: results and files, committed by a record that is written last."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, UsageError
from dist_ckpt.events import log
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, checksum, read_twice, seal, unseal
from dist_ckpt.format.manifest import Count, Provenance
from dist_ckpt.format.names import MILESTONES, CheckpointId
from dist_ckpt.format.tree import Tree
from dist_ckpt.run.line import Line
from dist_ckpt.storage import Store

RECORD = "milestone.json"
_NAME = re.compile(r"\w([\w .,+=()\[\]-]{0,98}[\w)\]])?")


class Record(msgspec.Struct):
    name: str
    step: Count
    after: str | None  # the folder of the last checkpoint before it
    created: float
    results: Tree
    files: dict[str, tuple[Count, str]]  # size and checksum
    user_provenance: dict[str, Any] | None
    provenance: Provenance
    after_job: str = ""
    fork: str = ""  # the rollback, if any, after which its step was taken


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name == RECORD:
        raise UsageError(f"{what} must be a plain file name of at most 100 characters, with no folder, not {name!r}.")


def find_milestone(run: Store, name: str, step: int, line: Line) -> tuple[Store, Record] | None:
    """A sound milestone, made on this very history."""
    pattern = re.compile(re.escape(f"{name}-step-{step:08d}-") + "[0-9a-f]{8}")
    for folder_name in sorted(filter(pattern.fullmatch, run.names(MILESTONES))):
        folder = run.child(f"{MILESTONES}/{folder_name}")
        record, _ = _read(folder)
        after = CheckpointId.parse(record.after) if record and record.after else None
        if record and record.fork == line.fork_at(step) and (after is None or line.includes(after, record.after_job)):
            return folder, record
    return None


def commit_milestone(run: Store, record: Record, files: Mapping[str, bytes]) -> Store:
    """Lists `files` in the record, and returns the milestone's folder."""
    record.files = {file: (len(data), checksum(data)) for file, data in files.items()}
    folder = run.child(f"{MILESTONES}/{record.name}-step-{record.step:08d}-{run.runtime.token(4)}")
    _write(folder, {**files, RECORD: seal(record)})
    return folder


def copy_milestones(source: Store, target: Store, done: set[str]) -> None:
    """Copy those that the target lacks. `done` remembers the names that need no second look."""
    for name in sorted(set(source.names(MILESTONES)) - done):
        path = f"{MILESTONES}/{name}"
        if RECORD not in target.names(path):
            record, files = _read(source.child(path))
            if record is None:
                continue
            _write(target.child(path), files)
        done.add(name)


def _write(folder: Store, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        if name != RECORD:
            folder.put(name, data)
    folder.create(RECORD, files[RECORD])


def _read(folder: Store) -> tuple[Record | None, dict[str, bytes]]:
    try:
        return read_twice(_read_checked, folder)
    except (CorruptCheckpointError, MissingFileError, UsageError) as error:
        if RECORD in folder.names():
            log.warning("A damaged milestone is ignored: %s", error)
        return None, {}


def _read_checked(folder: Store) -> tuple[Record, dict[str, bytes]]:
    files = {RECORD: folder.read(RECORD, MAX_DOCUMENT_BYTES)}
    record = unseal(files[RECORD], Record, folder.url_of(RECORD))
    for name, (size, expected) in record.files.items():
        check_name("A milestone's file", name)
        files[name] = folder.read(name, size)
        if checksum(files[name]) != expected:
            raise CorruptCheckpointError(f"{folder.url_of(name)} does not match its checksum.")
    return record, files
