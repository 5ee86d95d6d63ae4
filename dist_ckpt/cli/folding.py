"""One row for many numbered names, such as `layers.{0-7}.weight`. A folded name stands for exactly the names given."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
Row = tuple[str, ...]
Numbers = tuple[str, ...]  # as they are written, so that leading zeros stay
Product = tuple[tuple[Numbers, ...], list[int]]  # the choices for each number, and the names' positions

_NUMBER = re.compile(r"(?<![0-9%])(?<!%2)([0-9]{1,18})(?![0-9])")  # %2F and %25 are escapes
_INSIDE_PARAMETER = re.compile(r"((?:[^/]*/)+?)([^/]*\.[^/]*)/(.+)")  # optimizer/state/model/ 0.weight /exp_avg
_FEWEST_UNDER_HEADING = 3


class Fold(NamedTuple):
    name: str
    members: list[int]  # positions in the list of names


def numbers_in(name: str) -> Numbers:
    return tuple(_NUMBER.findall(name))


def text_around_numbers(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(name)[::2])


class Folder(Generic[T]):
    """Makes the rows of a table.

    `kinds` is given the items whose names differ only in numbers, in numeric order, and labels each. Only items with
    one label share a row. `describe` gives the cells that follow the name, for the items of one row.
    """

    def __init__(
        self, kinds: Callable[[list[T]], Iterable[Hashable]], describe: Callable[[list[T]], Sequence[str]]
    ) -> None:
        self._kinds, self._describe = kinds, describe

    def rows(self, named: Sequence[tuple[str, T]], *, show_all: bool = False) -> list[Row]:
        """A row of one cell may be a heading, in which `*` stands for the names that are indented below it."""
        if show_all:
            return [(name, *self._describe([item])) for name, item in named]
        blocks: dict[tuple[str, str], list[Fold]] = defaultdict(list)
        for fold in self._folds(named):
            match = _INSIDE_PARAMETER.fullmatch(fold.name)
            blocks[(match[1], match[3]) if match else (fold.name, "")].append(fold)
        return self._under_headings(named, blocks)

    def _folds(self, named: Sequence[tuple[str, T]]) -> list[Fold]:
        families: dict[tuple[str, ...], list[tuple[Numbers, int]]] = defaultdict(list)
        for index, (name, _) in enumerate(named):
            families[text_around_numbers(name)].append((numbers_in(name), index))
        folds = []
        for text, family in families.items():
            family.sort(key=lambda member: [int(number) for number in member[0]])
            alike: dict[Hashable, list[tuple[Numbers, int]]] = defaultdict(list)
            for kind, member in zip(self._kinds([named[index][1] for _, index in family]), family, strict=True):
                alike[kind].append(member)
            for members in alike.values():
                for axes, indices in _products(members):
                    parts = itertools.zip_longest(text, map(_numbers_text, axes), fillvalue="")
                    folds.append(Fold("".join(itertools.chain(*parts)), indices))
        return folds

    def _under_headings(self, named: Sequence[tuple[str, T]], blocks: dict[tuple[str, str], list[Fold]]) -> list[Row]:
        """An optimizer's names are too long to repeat, and its kinds of state often have the very same rows."""

        def row(name: str, members: list[int]) -> Row:
            return (name, *self._describe([named[index][1] for index in members]))

        sections: list[tuple[str, list[str], list[Row]]] = []
        above: set[str] = set()  # the parameters in the section before
        places = {start: place for place, start in enumerate(dict.fromkeys(start for start, _ in blocks))}
        for start, end in sorted(blocks, key=lambda block: (places[block[0]], block[1])):
            folds = blocks[start, end]
            if len(folds) < _FEWEST_UNDER_HEADING:
                sections.append(("", [], [row(*fold) for fold in folds]))
                above = set()
                continue
            rows = [row(f"  {fold.name[len(start) : -len(end) - 1]}", fold.members) for fold in folds]
            members = [index for fold in folds for index in fold.members]
            parameters = {named[index][0].rsplit("/", end.count("/") + 1)[0] for index in members}
            if sections and (sections[-1][0], sections[-1][2]) == (start, rows):
                sections[-1][1].append(end)
                continue
            if parameters == above and len(set(self._kinds([named[index][1] for index in members]))) == 1:
                rows = [row(f"  (the same {len(parameters):,} names)", members)]
            sections.append((start, [end], rows))
            above = parameters
        table: list[Row] = []
        for start, ends, rows in sections:
            if ends:
                table.append((f"{start}*/{ends[0] if len(ends) == 1 else '{' + ','.join(ends) + '}'}",))
            table += rows
        return table


def fold_equal(rows: Sequence[Row], *, show_all: bool = False) -> list[Row]:
    """Fold the rows that differ in nothing but the numbers in their first cell."""
    folder = Folder[Row](lambda cells: cells, lambda cells: cells[0])
    return folder.rows([(row[0], row[1:]) for row in rows], show_all=show_all)


def _products(members: list[tuple[Numbers, int]]) -> list[Product]:
    """Join names along one number at a time, from the last. In each result, every combination exists."""
    products: list[Product] = [(tuple((number,) for number in numbers), [index]) for numbers, index in members]
    for axis in reversed(range(len(members[0][0]))):
        joined: dict[tuple[Numbers, ...], tuple[list[str], list[int]]] = defaultdict(lambda: ([], []))
        for axes, indices in products:
            numbers, all_indices = joined[axes[:axis] + axes[axis + 1 :]]
            numbers += axes[axis]
            all_indices += indices
        products = [
            ((*others[:axis], tuple(sorted(numbers, key=int)), *others[axis:]), indices)
            for others, (numbers, indices) in joined.items()
        ]
    return products


def _numbers_text(numbers: Numbers) -> str:
    """`{0-2,5}`, or `{0,2,...,78}` for evenly spaced numbers, as in a model whose layers alternate."""
    if len(numbers) == 1:
        return numbers[0]
    stride = int(numbers[1]) - int(numbers[0])
    if len(numbers) > 5 and stride > 1 and all(_follows(*pair, stride) for pair in itertools.pairwise(numbers)):
        return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
    runs = [[numbers[0]]]
    for before, number in itertools.pairwise(numbers):
        if not _follows(before, number, 1):
            runs.append([])
        runs[-1].append(number)
    return "{" + ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs) + "}"


def _follows(before: str, number: str, stride: int) -> bool:
    return str(int(before) + stride).zfill(len(before)) == number
