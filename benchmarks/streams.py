"""`ElasticStream` beside torchdata's `StatefulDataLoader` on the same files, and the cost of a resume."""

import itertools
import json
import statistics
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

from benchmarks import resources, timing
from dist_ckpt import Checkpointer, ElasticStream

LANES = BATCH = 64
FILES, ROWS, ROWS_IN_A_GROUP = 8, 64_000, 1000  # each row is about 1 kB of text
STEPS, SHUFFLE_BUFFER, LENGTH = 500, 4096, 1024
RESUMED_STEPS = (100, 100_000)


def write(rank, root):
    import pyarrow as pa
    import pyarrow.parquet as pq

    generator = np.random.default_rng(0)
    words = [bytes(generator.integers(97, 123, 2 + n % 8, np.uint8)).decode() for n in range(20_000)]
    for number, ids in enumerate(np.array_split(np.arange(ROWS), FILES)):
        texts = (" ".join(words[n] for n in generator.integers(0, len(words), 100 + id % 120)) for id in ids)
        rows = [{"id": id, "text": text} for id, text in zip(ids.tolist(), texts, strict=True)]
        pq.write_table(pa.Table.from_pylist(rows), f"{root}/{number}.parquet", row_group_size=ROWS_IN_A_GROUP)
        Path(root, f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # Short rows, so that 100,000 steps stay within the first pass and take little time.
    table = pa.table({"id": np.arange(8 * (RESUMED_STEPS[-1] + 1000))})
    pq.write_table(table, f"{root}/long.pq", row_group_size=10_000)


def _dataset(root, kind, pattern=None):
    import datasets

    read = datasets.IterableDataset.from_parquet if kind == "parquet" else datasets.IterableDataset.from_json
    return read(sorted(map(str, Path(root).glob(pattern or f"*.{kind}"))), split="train", cache_dir=f"{root}/cache")


def _tokens(row):
    """The cheapest tokenizer, which leaves the loaders' own costs in view."""
    return np.frombuffer(row["text"].encode(), np.uint8)


class _Packed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.left = rows, np.empty(0, np.int64)

    def __iter__(self):
        for row in self.rows:
            self.left = np.concatenate([self.left, _tokens(row)])
            while len(self.left) >= LENGTH:
                full, self.left = self.left[:LENGTH], self.left[LENGTH:]
                yield torch.from_numpy(full)

    def state_dict(self):
        return {"rows": self.rows.state_dict(), "left": self.left}

    def load_state_dict(self, state):
        self.rows.load_state_dict(state["rows"])
        self.left = state["left"]


def _ours(rows, packs, workers):
    options = {"shuffle_buffer": SHUFFLE_BUFFER, "transform": _tokens, "pack_to": LENGTH} if packs else {}
    return ElasticStream(rows, BATCH, lanes=LANES, num_workers=workers, **options)


def _theirs(rows, packs, workers):
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader

    size = dist.get_world_size()
    rows = split_dataset_by_node(rows, dist.get_rank(), size)
    if packs:
        rows = _Packed(rows.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER // size // max(1, workers)))
    return StatefulDataLoader(rows, BATCH // size, num_workers=workers)


def _cpu_seconds():
    """Of this process and its running workers."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def _time(build, *arguments):
    """Wall and CPU seconds from building a loader to its last batch. The CPU seconds are summed over the ranks."""

    def read():
        batches = iter(build(*arguments))
        assert sum(1 for _ in itertools.islice(batches, STEPS)) == STEPS
        return batches  # which keeps the workers alive until their time has been read

    before = _cpu_seconds()
    wall, _ = timing.timed(read)
    cpu = torch.tensor(_cpu_seconds() - before)
    dist.all_reduce(cpu)
    return wall, cpu.item()


def throughput(rank, root, kind, packs, workers, repeats):
    rows, contenders = _dataset(root, kind), (_ours, _theirs)
    rounds = np.array([[_time(build, rows, packs, workers) for build in contenders] for _ in range(repeats + 1)])
    (our_wall, our_cpu), (their_wall, their_cpu) = np.median(rounds[1:], axis=0).tolist()
    return {
        "rows/s": round(STEPS * BATCH / our_wall),
        "torchdata, rows/s": round(STEPS * BATCH / their_wall),
        "ratio": round(their_wall / our_wall, 2),
        "ratio by CPU time": round(their_cpu / our_cpu, 2),
    }


def resumes(rank, root, repeats):
    """Milliseconds for a restore and the first batch, with 8 lanes on one rank."""
    rows = _dataset(root, "parquet", "long.pq")

    def build():
        return ElasticStream(rows, 8, shuffle_buffer=SHUFFLE_BUFFER)

    def resume(step):
        with Checkpointer(f"{root}/run-{step}", {"data": (stream := build())}) as ckpt:
            return timing.timed(lambda: (ckpt.restore(), next(iter(stream)))[1]["id"].tolist())

    stream, expected = build(), {}
    for step, batch in zip(range(1, RESUMED_STEPS[-1] + 2), stream, strict=False):
        if step in RESUMED_STEPS:
            with Checkpointer(f"{root}/run-{step}", {"data": stream}) as ckpt:
                ckpt.save(step)
        if step - 1 in RESUMED_STEPS:
            expected[step - 1] = batch["id"].tolist()
    times = {step: [] for step in RESUMED_STEPS}
    for _, step in itertools.product(range(repeats + 1), RESUMED_STEPS):
        seconds, batch = resume(step)
        assert batch == expected[step]
        times[step].append(1000 * seconds)
    return {f"step {step:,}": round(statistics.median(one[1:])) for step, one in times.items()}


def memory(rank, root, kind, shuffle_buffer, steps):
    """The MiB that a rank's peak grows by."""
    stream = ElasticStream(_dataset(root, kind), BATCH, shuffle_buffer=shuffle_buffer)
    return resources._peak_during(lambda: sum(1 for _ in itertools.islice(stream, steps)))


def measure(root, repeats, on_ranks):
    import datasets  # noqa: F401  # once, before the forks
    import torchdata.stateful_dataloader  # noqa: F401

    on_ranks(1, write, root)
    figures = {}
    for kind, packs, workers in itertools.product(("parquet", "jsonl"), (False, True), (0, 1)):
        name = f"{kind}, {'shuffled and packed' if packs else 'plain rows'}, {workers} workers"
        figures[name] = on_ranks(2, throughput, root, kind, packs, workers, repeats)[0]
    figures["resume, ms"] = on_ranks(1, resumes, root, repeats)[0]
    figures["memory, MiB"] = {
        f"{kind}, buffer {buffer:,}, {steps:,} steps": max(on_ranks(2, memory, root, kind, buffer, steps))
        for kind in ("parquet", "jsonl")
        for buffer, steps in ((0, 300), (0, 3000), (32_000, 3000))
    }
    return figures
