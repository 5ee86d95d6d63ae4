"""The rules by which a restore renames and skips the entries of modules."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from dist_ckpt.errors import UsageError

Rename = Mapping[str, str] | Callable[[str], str]
NewNames = dict[str, str | None]  # by the names in the source; None for those that are skipped

_SAMPLED_NAMES = 40
_MOST_SUGGESTED = 3


@dataclass(frozen=True, repr=False)
class Renaming:
    prefixes: tuple[tuple[str, str], ...] = ()  # the longest first
    function: Callable[[str], str] | None = None
    globs: tuple[str, ...] = ()

    @staticmethod
    def of(rename: Rename | None, skip: str | Iterable[str] | None) -> Renaming:
        globs = (
            [] if skip is None else [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
        )
        if not all(isinstance(glob, str) for glob in globs):
            raise UsageError(f'skip must be a glob or a list of globs, such as ["head.*"], not {skip!r}.')
        if rename is None or callable(rename):
            return Renaming((), rename, tuple(sorted(globs)))
        if not (isinstance(rename, Mapping) and all(isinstance(one, str) for one in (*rename, *rename.values()))):
            raise UsageError(f'rename must be a function, or a dict such as {{"old.": "new."}}, not {rename!r}.')
        prefixes = sorted(rename.items(), key=lambda pair: (-len(pair[0]), pair))
        return Renaming(tuple(prefixes), None, tuple(sorted(globs)))

    def __repr__(self) -> str:
        """The same on ranks that agree, so it leaves out a function's address."""
        return f"(rename={'a function' if self.function else dict(self.prefixes)}, skip={list(self.globs)})"

    @property
    def renames(self) -> bool:
        return bool(self.prefixes or self.function)

    def skips(self, name: str) -> bool:
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self.globs)

    def new_name(self, name: str) -> str | None:
        """A name is skipped if a glob matches it before or after it is renamed."""
        if self.skips(name):
            return None
        try:
            new = self.function(name) if self.function else _replaced(name, self.prefixes)
        except Exception as error:
            raise UsageError(f"rename raised {error!r} for {name!r}. Return the name itself to keep it.") from error
        if not isinstance(new, str) or not new:
            raise UsageError(f"rename turns {name!r} into {new!r}, which is no name. Use skip= to leave an entry out.")
        return None if self.skips(new) else new

    def new_names(self, module: str, names: Iterable[str]) -> NewNames:
        return require_distinct(module, {name: self.new_name(name) for name in names})


def require_distinct(module: str, names: NewNames) -> NewNames:
    old_names: dict[str, str] = {}
    for old, new in names.items():
        if new is not None and old_names.setdefault(new, old) != old:
            raise UsageError(
                f"Both {old_names[new]!r} and {old!r} of {module} would be loaded as {new!r}. Rename or skip one."
            )
    return names


def digest(names: NewNames) -> str:
    """For ranks to compare, since they cannot compare their functions."""
    return xxh3_64_hexdigest(ascii(sorted(names.items())).encode())


def suggest_rename(stored: Collection[str], live: Collection[str]) -> dict[str, str]:
    """The few prefixes whose replacement makes the most names match. Empty if none helps."""
    wanted, chosen = set(live), dict[str, str]()

    def renamed(prefixes: Mapping[str, str]) -> list[str]:
        ordered = sorted(prefixes.items(), key=lambda pair: -len(pair[0]))
        return [_replaced(name, ordered) for name in stored]

    def gain(prefixes: Mapping[str, str]) -> int:
        names = renamed(prefixes)
        return len(wanted.intersection(names)) if len(set(names)) == len(names) else -1

    for _ in range(_MOST_SUGGESTED):
        now = renamed(chosen)
        astray = sorted(old for old, new in zip(stored, now, strict=True) if new not in wanted)
        guesses = _guesses(astray[:: len(astray) // _SAMPLED_NAMES + 1], sorted(wanted.difference(now)))
        scores = {(old, new): gain({**chosen, old: new}) for old, new in guesses}
        best = max(scores, key=lambda pair: (scores[pair], -len("".join(pair))), default=None)
        if best is None or scores[best] <= gain(chosen):
            break
        chosen[best[0]] = best[1]
    return chosen


def _guesses(astray: list[str], unfilled: list[str]) -> list[tuple[str, str]]:
    """For each name, the prefixes that turn it into the names with which it shares its longest ending."""
    by_ending: dict[str, list[str]] = {}
    for name in unfilled:
        for prefix, ending in _cuts(name):
            by_ending.setdefault(ending, []).append(prefix)
    guesses = []
    for name in astray:
        old, ending = next((cut for cut in _cuts(name) if cut[1] in by_ending), ("", ""))
        guesses += [(old, new) for new in by_ending.get(ending, ())[:3]]
    return list(dict.fromkeys(guesses))


def _cuts(name: str) -> list[tuple[str, str]]:
    return [(name[:at], name[at:]) for at in range(len(name)) if at == 0 or name[at - 1] == "."]


def _replaced(name: str, prefixes: Iterable[tuple[str, str]]) -> str:
    return next((new + name[len(old) :] for old, new in prefixes if name.startswith(old)), name)
