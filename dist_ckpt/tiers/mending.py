"""Mending the incremental checkpoints of a copy's target from one another, which needs no source that has them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MissingFileError
from dist_ckpt.events import Event
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.run import pins
from dist_ckpt.run.cloning import CloneRules
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.sources.verify import buffers_for, read_and_check
from dist_ckpt.storage import Store
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.neighbours import Neighbours


def mend_links(target: Ledger, rules: CloneRules, done: set[CheckpointId], report: Callable[[Event], object]) -> None:
    """Check each file of which a verified checkpoint has the like, and replace it if it is damaged.

    `done` are the checkpoints that need no further look, and grows.
    """
    commits = [entry for entry in target.view().commits if entry.summary and entry.summary.cloned is not None]
    waiting = [entry for entry in commits if entry.id not in target.firm and entry.id not in done]
    verified = [entry for entry in commits if entry.id in target.firm] if waiting else []
    sources = {file.digest: (entry.folder, file) for entry in verified for _, file in _files_of(entry)}
    sound: set[Hashable] = set()
    for entry in waiting if sources else ():
        with contextlib.suppress(CheckpointNotFoundError, MissingFileError):  # retention came first
            if size := _mend(entry, sources, sound, rules):
                report(Event("backed_up", entry.id.step, entry.folder.url, size))
        done.add(entry.id)


def _mend(entry: Entry, sources: dict[str, tuple[Store, ShardFile]], sound: set[Hashable], rules: CloneRules) -> int:
    """Returns the bytes replaced. `sound` are the files on a disk that have been read under another name."""
    folder, run, replaced = entry.folder, entry.folder.parent(), 0
    files = [(rank, file) for rank, file in _files_of(entry) if file.digest in sources]
    links, neighbours = folder.links(), Neighbours(folder, entry.id, rules)
    buffers = buffers_for(files)
    for rank, file in files:
        link = links.get(file.name)
        if link and link.identity in sound:
            continue
        with buffers.borrow() as buffer:
            if read_and_check(folder, rank, file, buffer[: file.size]) is None:
                sound.add(link and link.identity)
                continue
            with copying.holding(entry.id, None, run, None):
                pins.require_present(run, entry.id)
                copying.place_file(folder, rank, file, buffer[: file.size], neighbours, sources[file.digest])
                folder.sync()
        replaced += file.size
    return replaced


def _files_of(entry: Entry) -> list[tuple[int, ShardFile]]:
    """None if its records are gone or damaged: only a source that has the checkpoint can mend those."""
    try:
        checkpoint = entry.open()
        checkpoint.fetch_receipts(ranks := range(checkpoint.summary.world_size))
    except (CorruptCheckpointError, MissingFileError):
        return []
    return [(rank, file) for rank in ranks for file in checkpoint.receipt(rank).files]
