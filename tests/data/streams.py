"""Sources for the tests of `ElasticStream`, and jobs whose ranks all live in this process."""

import itertools
import json
import random

import numpy as np
import torch

from dist_ckpt import ElasticStream


def numbers(count, first=0):
    def source(lane, lanes):
        yield from range(first + lane, first + count, lanes)

    return source


class Seekable:
    """Counts what all its instances have read."""

    reads = 0

    def __init__(self, lane, lanes, count=10**9, first=0, ballast=None):
        self.items, self.at, self.ballast = range(first + lane, first + count, lanes), 0, ballast

    def __iter__(self):
        while self.at < len(self.items):
            Seekable.reads += 1
            self.at += 1
            yield self.items[self.at - 1]

    def state_dict(self):
        return {"at": self.at, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.at = state["at"]


def noisy_tokens(item):
    """Draws from all three global generators. Some results are empty, and some are longer than a row."""
    number = item["id"] if isinstance(item, dict) else item
    return [number, np.random.randint(1000), int(torch.randint(1000, ()))] * random.randrange(4)


def write_files(folder, kind, sizes, first=0, group=7, text=lambda number: "é" * (number % 9)):
    """A `datasets` stream over files with these numbers of rows, whose ids count up from `first`."""
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir(parents=True, exist_ok=True)
    ids, paths = itertools.count(first), [folder / f"part {n}.{kind}" for n in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        rows = [{"id": number, "text": text(number)} for number in itertools.islice(ids, size)]
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group)
        elif kind == "csv":
            path.write_text("id,text\n" + "".join(f"{row['id']},x{row['text']}\n" for row in rows))
        else:
            path.write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    read = getattr(datasets.IterableDataset, f"from_{kind.removesuffix('l')}")
    return read(list(map(str, paths)), split="train", cache_dir=str(folder / "cache"))


def plain(items):
    return [item.tolist() if isinstance(item, torch.Tensor) else item for item in items]


def take(stream, steps):
    """This rank's share of each of the next global batches."""
    batches = iter(stream)
    return [[item for _ in range(stream.accumulation_steps) for item in plain(next(batches))] for _ in range(steps)]


def joined(shares):
    return [list(itertools.chain(*parts)) for parts in zip(*shares, strict=True)]


def job(source, batch, steps, size=1, state=None, **options):
    """The global batches, and the state of all ranks after them."""
    shares, states = [], []
    for rank in range(size):
        stream = ElasticStream(source, batch, dp_rank=rank, dp_size=size, **{"collate_fn": list, **options})
        if state:
            stream.load_state_dict(state)
        shares.append(take(stream, steps))
        states.append(stream.state_dict())
    return joined(shares), {**states[0], "positions": {n: at for one in states for n, at in one["positions"].items()}}


def restarted(source, batch, legs, **options):
    """`legs` has the steps, the world size and the workers of each job."""
    batches, state = [], None
    for steps, size, workers in legs:
        more, state = job(source, batch, steps, size, state, num_workers=workers, **options)
        batches += more
    return batches


def by_lane(batches, lanes):
    share = len(batches[0]) // lanes
    return [[item for batch in batches for item in batch[n * share : (n + 1) * share]] for n in range(lanes)]
