"""Finding a file of an incremental checkpoint among the checkpoints that a copy's target has already."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable

from dist_ckpt.errors import CheckpointError
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, read_twice
from dist_ckpt.format.names import MANIFEST, CheckpointId, receipt_name
from dist_ckpt.format.receipt import ShardFile, parse_receipt
from dist_ckpt.run.cloning import MAX_ORIGINS, Cloner, CloneRules
from dist_ckpt.storage import Store


class Neighbours:
    """Those of the folder's own generation. What they say is only a lead: the caller reads back every clone."""

    def __init__(self, folder: Store, found: CheckpointId, rules: CloneRules) -> None:
        self._run, self._found, self._rules, self._cloner = folder.parent(), found, rules, Cloner(folder)
        self._names = functools.cache(self._read_names)
        self._links = functools.cache(lambda other: self._run.links(other.folder))

    def clone(self, rank: int, file: ShardFile) -> bool:
        """False if the file has to be written."""
        if not file.digest or self._rules.stands_alone(self._found.step):
            return False
        with contextlib.suppress(CheckpointError):
            for other in self._origins:
                name = self._names(other, rank).get(file.digest)
                link = self._links(other).get(name or "")
                if name and not (link and link.identity in self._avoided):
                    return self._cloner.clone(other, name, file.name)
        return False

    def shares_too_much(self, file: ShardFile) -> bool:
        """Whether a file in the folder is a link to one that it must not share."""
        link = self._links(self._found).get(file.name) if file.digest else None
        return link is not None and link.names > 1 and link.identity in self._avoided

    @functools.cached_property
    def _others(self) -> list[CheckpointId]:
        found, ids = self._found, filter(None, map(CheckpointId.parse, self._run.live_names()))
        others = (other for other in ids if other.generation == found.generation and other != found)
        return sorted(others, key=lambda other: abs(other.attempt - found.attempt))

    @property
    def _origins(self) -> list[CheckpointId]:
        return [other for other in self._others if not self._rules.stands_alone(other.step)][:MAX_ORIGINS]

    @functools.cached_property
    def _avoided(self) -> set[Hashable]:
        """The files of the next commit, or if there is none, of the one before. Only the newest two must differ."""
        found = self._found
        later_first = sorted(self._others, key=lambda other: other < found)
        rivals = self._rules.rivals(found.step, later_first, lambda other: MANIFEST in self._links(other))
        return {link.identity for other in rivals for link in self._links(other).values()}

    def _read_names(self, other: CheckpointId, rank: int) -> dict[str, str]:
        """The name of each of the rank's files there, by its digest."""
        path = f"{other.folder}/{receipt_name(rank)}"
        try:
            receipt = read_twice(lambda: parse_receipt(self._run.read(path, MAX_DOCUMENT_BYTES), path), absent=False)
        except CheckpointError:
            return {}
        return {file.digest: file.name for file in receipt.files}
