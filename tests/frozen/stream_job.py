"""Writes `format-1-stream`: a stream's checkpoint from 3 ranks, and the batches that followed it.

    python -m tests.frozen.stream_job

An existing folder is never rewritten.
"""

import tests.support.environment  # noqa: F401  # isort: skip

import functools
import json
import tempfile
from pathlib import Path

from dist_ckpt import Checkpointer, ElasticStream
from tests.data.streams import Seekable, joined, noisy_tokens, numbers, take, write_files
from tests.frozen import provenance
from tests.support.ranks import run_ranks

NAME, STEP, LATER_STEPS = "format-1-stream", 300, 30


def sources(folder):
    """One of each kind. The files are long enough for a lane to reach its second piece."""
    return [
        write_files(folder / "parquet", "parquet", [1700, 1300], group=1000),
        write_files(folder / "jsonl", "jsonl", [150, 60], first=5000, text=lambda number: "x" * 5000),
        numbers(31, 6000),
        functools.partial(Seekable, count=50, first=7000),
    ]


def build(sources):
    options = {"seed": 7, "weights": [5, 2, 1, 1], "shuffle_buffer": 96, "transform": noisy_tokens, "pack_to": 5}
    return ElasticStream(sources, 12, lanes=6, **options)


def _write(rank, run, sources):
    stream = build(sources)
    take(stream, STEP)
    with Checkpointer(run, {"data": stream}) as ckpt:
        ckpt.save(STEP)
    return take(stream, LATER_STEPS)


if __name__ == "__main__":
    folder = Path(__file__).parent / NAME
    folder.mkdir()
    provenance.store_none()
    with tempfile.TemporaryDirectory() as scratch:
        batches = joined(run_ranks(3, _write, folder / "run", sources(Path(scratch))))
    (folder / "batches.json").write_text(json.dumps(batches, separators=(",", ":")) + "\n")
