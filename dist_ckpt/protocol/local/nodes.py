"""Which ranks share a node, and where each keeps its second copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dist_ckpt.protocol.group import Group


class NodeMap:
    """`homes` has each rank's node name and local folder. Ranks of one node that name two folders count as two."""

    def __init__(self, homes: Sequence[tuple[str, str]]) -> None:
        ranks: dict[tuple[str, str], list[int]] = {}
        for rank, home in enumerate(homes):
            ranks.setdefault(home, []).append(rank)
        self.ranks = list(ranks.values())
        self.of_rank = {rank: node for node, members in enumerate(self.ranks) for rank in members}
        names = [name for name, _ in ranks]
        self.peers: dict[int, int] = {}  # for each rank, the rank on the next node that takes its copies
        for node, members in enumerate(self.ranks):
            later = ((node + shift) % len(names) for shift in range(1, len(names)))
            if (peer := next((other for other in later if names[other] != names[node]), None)) is not None:
                self.peers |= {rank: self.member(peer, index) for index, rank in enumerate(members)}

    def member(self, node: int, index: int) -> int:
        return self.ranks[node][index % len(self.ranks[node])]

    def with_rank(self, rank: int) -> list[int]:
        return self.ranks[self.of_rank[rank]]

    def is_keeper(self, rank: int) -> bool:
        """One rank of each node lists its folder, sweeps it and writes its manifests."""
        return self.with_rank(rank)[0] == rank


def turns(group: Group, targets: Iterable[int], sources: Iterable[int]) -> Iterator[tuple[int | None, int | None]]:
    """Whom to send to and whom to receive from, in an order in which no ranks wait for each other in a circle."""
    sending = {(rank - group.rank) % group.size: rank for rank in targets}
    receiving = {(group.rank - rank) % group.size: rank for rank in sources}
    for distance in sorted({*sending, *receiving}):
        yield sending.get(distance), receiving.get(distance)
