"""What the nodes hold at a restore, file by file, and which of their checkpoints may be resumed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from dist_ckpt.errors import CorruptCheckpointError, StorageError, some
from dist_ckpt.events import Event, log
from dist_ckpt.format.document import checksum
from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.names import MANIFEST, CheckpointId, rank_of_file, receipt_name
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.protocol.group import Group
from dist_ckpt.protocol.local.serving import FileService, Request, SpreadFolder
from dist_ckpt.protocol.local.tier import LocalTier
from dist_ckpt.run.local_history import LocalHistory
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.tiers.node_folder import Holding, NodeFolder, unsound_documents, unsound_shards


class Inventory:
    """All ranks make it together. `offer`, `reject` and `warn_if_unused` are for the leader, who alone sees all."""

    def __init__(self, group: Group, tier: LocalTier, history: LocalHistory) -> None:
        self.skipped: list[Event] = []
        self.seen: list[CheckpointId] = []  # all folders on this node, whether they count or not
        self._group, self._tier, self._history, self._nodes = group, tier, history, tier.nodes
        self._own = NodeFolder(tier.local_dir, history.claim.run_id)
        self._node = tier.nodes.of_rank[group.rank]
        self._service: FileService | None = None
        self._holders: dict[str, dict[str, list[int]]] = {}  # by folder and file, the nodes with a copy not known bad
        self._candidates: list[Summary] = []
        self._here: dict[CheckpointId, set[str]] = {}
        self._root = group.decide(self._join, self._list, slow=True)  # the leader's, so that all name a folder alike

    def offer(self, is_wanted: Callable[[Summary], bool]) -> Summary | None:
        """The newest that may be whole."""
        for summary in filter(is_wanted, self._candidates.copy()):
            holders = self._holders[summary.id.folder]
            absent = [rank for rank in range(summary.world_size) if not holders.get(receipt_name(rank))]
            if not absent:
                return summary
            self.reject(summary, f"None of this job's nodes has the files that rank {some(absent)} saved.")
        return None

    def reject(self, summary: Summary, reason: str) -> None:
        self._candidates.remove(summary)
        self._skip(summary.id, reason)

    def warn_if_unused(self, outcome: str) -> None:
        """For a restore that has taken nothing from the nodes. `outcome` completes "so"."""
        used = self._history.claim.local
        if used and not self._history.is_here:
            log.warning(
                "The nodes' checkpoints are not used, as they were saved for %s. So %s.", used.location, outcome
            )
        elif used and (self.skipped or not self._candidates):
            log.warning(
                "The last job saved on its nodes too, but these hold no whole checkpoint of it. So %s.", outcome
            )

    def open(self, summary: Summary) -> Checkpoint:
        if self._service is None:  # on every rank, before anything can fail
            self._service = FileService(self._tier.group, self._own.store, self._server_of)
        found, here = summary.id, self._here.setdefault(summary.id, set())
        has_all = all(receipt_name(rank) in here for rank in range(summary.world_size))
        own, url = self._own.store.child(found.folder), f"{self._root}/{found.folder}"
        try:
            checkpoint = Checkpoint(SpreadFolder(url, own, here, self._service, has_all=has_all))
        except StorageError as error:
            raise CorruptCheckpointError(str(error)) from error
        if checkpoint.summary != summary:
            raise checkpoint.damaged(MANIFEST, "has been replaced")
        return checkpoint

    def drop_unsound(self, summary: Summary) -> bool:
        """After a restore has met damage: every node checks its copies. Returns whether another try may succeed."""
        found = []
        with contextlib.suppress(CorruptCheckpointError):
            # Receipts first, since the shard files are checked against whichever copy of them is sound.
            for check in (self._check_documents, self._check_shards):
                dropped = self._group.decide(lambda lists: self._drop(summary, lists), check, summary, slow=True)
                self._here[summary.id] -= {name for node, name in dropped if node == self._node}
                found += dropped
            return bool(found)
        return False

    def close(self, *, is_in_step: bool) -> None:
        if self._service:
            self._service.stop(wait=is_in_step)

    def _list(self) -> dict[CheckpointId, Holding]:
        is_keeper, holdings = self._nodes.is_keeper(self._group.rank), {}
        try:
            self.seen = self._own.ids()
            for found in filter(self._history.job_of, self.seen):
                holding = self._own.holding(found)
                if holding.summary is None or holding.summary.job == self._history.job_of(found):
                    holdings[found], self._here[found] = holding, set(holding.files)
        except StorageError as error:
            if is_keeper:
                log.warning("This node's local checkpoints are not used. %s", error)
        return holdings if is_keeper else {}

    def _join(self, listed: list[dict[CheckpointId, Holding]]) -> str:
        summaries, damage = {}, {}
        for rank, holdings in enumerate(listed):
            for found, holding in holdings.items():
                for name in holding.files:
                    self._holders.setdefault(found.folder, {}).setdefault(name, []).append(self._nodes.of_rank[rank])
                if holding.summary:
                    summaries[found] = holding.summary
                elif holding.damage:
                    damage[found] = holding.damage
        self._candidates, self._root = [summaries[one] for one in sorted(summaries, reverse=True)], self._own.store.url
        for found in sorted(damage.keys() - summaries.keys()):
            if not summaries or found > max(summaries):
                self._skip(found, damage[found])
        return self._root

    def _skip(self, found: CheckpointId, reason: str) -> None:
        self.skipped.append(Event("skipped", found.step, f"{self._root}/{found.folder}", detail=reason, tier="local"))

    def _server_of(self, request: Request, client: int) -> int | None:
        nodes, own = self._nodes, self._nodes.of_rank[client]
        holders = [node for node in self._holders[request.folder].get(request.name, ()) if node != own]
        return nodes.member(holders[own % len(holders)], nodes.ranks[own].index(client)) if holders else None

    def _share(self, found: CheckpointId) -> list[str]:
        """The files that this rank checks for its node."""
        ranks = self._nodes.with_rank(self._group.rank)
        return [name for name in self._here[found] if ranks[(rank_of_file(name) or 0) % len(ranks)] == self._group.rank]

    def _check_documents(self, summary: Summary) -> list[tuple[str, str]]:
        checkpoint = self.open(summary)
        checksums = {receipt_name(rank): one for rank, one in enumerate(checkpoint.manifest.receipts)}
        checksums[MANIFEST] = checksum(checkpoint.manifest_bytes)
        mine = {name: checksums[name] for name in self._share(summary.id) if name in checksums}
        return list(unsound_documents(self._own.store.child(summary.id.folder), mine))

    def _check_shards(self, summary: Summary) -> list[tuple[str, str]]:
        checkpoint, names = self.open(summary), set(self._share(summary.id))

        def files() -> Iterator[tuple[int, ShardFile]]:
            for rank in sorted({rank for rank in map(rank_of_file, names) if rank is not None}):
                if rank < summary.world_size:
                    yield from ((rank, file) for file in checkpoint.receipt(rank).files if file.name in names)

        return list(unsound_shards(self._own.store.child(summary.id.folder), files()))

    def _drop(self, summary: Summary, lists: list[list[tuple[str, str]]]) -> list[tuple[int, str]]:
        holders, dropped = self._holders[summary.id.folder], []
        for rank, unsound in enumerate(lists):
            node = self._nodes.of_rank[rank]
            for name, reason in unsound:
                holders[name] = [other for other in holders.get(name, ()) if other != node]
                dropped.append((node, name))
                way_out = "Its other copy is used." if holders[name] else "It has no other copy."
                log.warning("On the node of rank %d: %s %s", rank, reason, way_out)
        return dropped
