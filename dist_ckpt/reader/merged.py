"""What several ranks saved, as one state."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from dist_ckpt.errors import some
from dist_ckpt.events import log
from dist_ckpt.format.keys import is_inner_key, is_note_key, owner_of, ranks_key, state_key
from dist_ckpt.format.tree import NOT_BEGUN, Tree
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.storage import Store


class MergedCheckpoint(Checkpoint):
    """Where the ranks' copies differ it shows the lowest rank's, and fills in what only another rank had.

    That is what rank 0 would get from a restore at another world size. The library's notes are hidden.
    """

    def __init__(self, folder: Store) -> None:
        super().__init__(folder)
        self._warned: set[str] = set()
        self._tensor_keys = list(filter(self._is_shown, super().tensor_keys()))
        self._value_keys = list(filter(self._is_shown, super().value_keys()))

    def tensor_keys(self) -> list[str]:
        return self._tensor_keys

    def value_keys(self) -> list[str]:
        return self._value_keys

    def value(self, key: str, rank: int | None = None) -> Tree:
        tree = super().value(key, self._keeper(key) if rank is None else rank)
        entry = self.contents.objects.get(key)
        if entry is None or entry.kind != "stateful":
            return tree
        if isinstance(tree, dict) and tree.keys() == {NOT_BEGUN, "dataset"}:
            return {}
        holders = self._holders(key)
        if rank is None and len(holders) > 1 and not entry.private:  # such as a wrapper of each pipeline stage
            from dist_ckpt.state.wrapper import completed

            self.fetch_receipts(holders)
            return functools.reduce(completed, (self.value(key, holder) for holder in holders))
        return tree

    def tensor(self, key: str, rank: int | None = None) -> StoredTensor:
        if rank is None and key in self.contents.per_rank_tensors:
            rank = self._keeper(owner_of(key, self.contents.per_rank_values))
        return super().tensor(key, rank)

    def warn_of_other_copies(self, keys: Iterable[str]) -> None:
        differing = [key for key in keys if key not in self._warned and len(self._holders(key)) > 1]
        self._warned.update(differing)
        if differing:
            log.warning(
                "These differ between the ranks that saved %s, and one copy is read, as a rule the lowest rank's: %s. "
                "`dist-ckpt export --rank` gives another rank's.",
                self.url,
                some(differing),
            )

    def _holders(self, key: str) -> list[int]:
        """The first rank with each distinct copy. Empty if all ranks have the same."""
        return sorted(set(self.value_sources(key) or self.tensor_sources(key) or ()) - {-1})

    def _keeper(self, key: str) -> int | None:
        """The rank that worked on a parameter's optimizer state, where the ranks divide that work."""
        holders, owner = self._holders(key), owner_of(key, self.contents.objects)
        if len(holders) < 2 or key not in self.contents.per_rank_values or is_inner_key(key):
            return None
        entry = self.contents.objects.get(owner)
        if entry is None or entry.kind != "optimizer" or entry.private or not key.startswith(state_key(owner, "")):
            return None
        from dist_ckpt.state.ownership import claim_strength, state_record

        self.fetch_receipts(holders)
        return max(holders, key=lambda holder: claim_strength(state_record(self.value(key, holder), key)))

    def _is_shown(self, key: str) -> bool:
        """A `PerRank` object has only the entries that it had on its lowest rank."""
        sources = self.value_sources(key) or self.tensor_sources(key)
        had_object = sources and self.value_sources(ranks_key(owner_of(key, self.contents.objects)))
        if sources and had_object and sources[next(rank for rank, one in enumerate(had_object) if one >= 0)] < 0:
            return False
        return not is_note_key(key)
