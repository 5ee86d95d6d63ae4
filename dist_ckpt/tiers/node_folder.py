"""One run's checkpoints in one node's `local_dir`. Each folder has only the files of this node and of its peer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, StorageError
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, checksum, read_twice
from dist_ckpt.format.manifest import Summary, parse_summary
from dist_ckpt.format.names import MANIFEST, CheckpointId, is_own_file
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.sources.verify import buffers_for, read_and_check
from dist_ckpt.storage import Store
from dist_ckpt.storage.local import final_name

_SHARD = ".safetensors"


class Holding(NamedTuple):
    """What a node has of one checkpoint. With neither a summary nor damage, it has no manifest."""

    files: frozenset[str]
    summary: Summary | None = None
    damage: str = ""


class NodeFolder:
    def __init__(self, local_dir: Store, run_id: str) -> None:
        # The id comes from storage, and must not lead out of the folder.
        self.store = local_dir.child(run_id if re.fullmatch(r"\w{1,64}", run_id) else checksum(run_id.encode()))

    def ids(self) -> list[CheckpointId]:
        return sorted(filter(None, map(CheckpointId.parse, self.store.names())))

    def holding(self, found: CheckpointId) -> Holding:
        folder = self.store.child(found.folder)
        files = frozenset(filter(is_own_file, folder.names()))
        if MANIFEST not in files:
            return Holding(files)
        try:
            summary = read_twice(
                lambda: parse_summary(folder.read(MANIFEST, MAX_DOCUMENT_BYTES), folder.url_of(MANIFEST))
            )
        except MissingFileError:
            return Holding(files - {MANIFEST})
        except (CorruptCheckpointError, StorageError) as error:
            return Holding(files - {MANIFEST}, damage=str(error))
        return Holding(files, summary) if summary.id == found else Holding(frozenset())

    def sweep(self, is_doomed: Callable[[CheckpointId], bool], heir: CheckpointId | None = None) -> None:
        """Only files with the library's own names go. Their room may be kept for `heir`, which is about to be saved."""
        for found in filter(is_doomed, self.ids()):
            if self.store.remove_link(found.folder):  # what it points to is not ours
                continue
            folder = self.store.child(found.folder)
            folder.delete(MANIFEST)
            if found == heir:  # a stale folder of that name, or two nodes share this one
                continue
            for name in filter(is_own_file, folder.names()):
                if heir and name.endswith(_SHARD):
                    self.store.recycle(f"{found.folder}/{name}", f"{heir.folder}/{name}")
                else:
                    folder.delete(name)
            self.store.remove_folder(found.folder)

    def publish(self, found: CheckpointId, manifest: bytes) -> None:
        """It also frees the room that was kept and not needed."""
        folder = self.store.child(found.folder)
        temporary = (name for name in folder.names() if is_own_file(name) and final_name(name) != name)
        folder.delete_many([name for name in temporary if final_name(name).endswith(_SHARD)])
        folder.put(MANIFEST, manifest)


def unsound_documents(folder: Store, checksums: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The name of each that differs from its checksum or cannot be read, and the reason."""

    def check(name: str) -> None:
        if checksum(folder.read(name, MAX_DOCUMENT_BYTES)) != checksums[name]:
            raise CorruptCheckpointError(f"{folder.url_of(name)} does not match its checksum.")

    for name in checksums:
        try:
            read_twice(check, name)
        except (CorruptCheckpointError, StorageError) as error:
            yield name, str(error)


def unsound_shards(folder: Store, files: Iterable[tuple[int, ShardFile]]) -> Iterator[tuple[str, str]]:
    """The same for shard files, each of which comes with its rank."""
    files = list(files)
    with buffers_for(files).borrow() as buffer:
        for rank, file in files:
            try:
                if damage := read_and_check(folder, rank, file, buffer[: file.size]):
                    yield file.name, damage.problem
            except StorageError as error:
                yield file.name, str(error)
