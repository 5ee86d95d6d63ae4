"""`ElasticStream` over the streams of `datasets`."""

import copy
import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest

from dist_ckpt import ElasticStream, StateMismatchError, UsageError
from dist_ckpt.data.stream import files
from tests.data.streams import by_lane, job, noisy_tokens, numbers, restarted, take, write_files
from tests.state.jobs import mlp

datasets = pytest.importorskip("datasets")
split_dataset_by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node

LEGS = [(2, 2, 0), (5, 3, 0), (1, 6, 0), (4, 1, 0)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each has 60 rows in fewer files than lanes."""
    folder = tmp_path_factory.mktemp("corpus é")
    sizes = {"parquet": [45, 15], "jsonl": [13, 40, 7], "csv": [30, 30]}
    return {kind: write_files(folder / kind, kind, rows) for kind, rows in sizes.items()}


def ids(batches):
    return sorted(row["id"] for batch in batches for row in batch)


def as_text(rows):
    return sorted(map(repr, rows))


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("shuffle_buffer", [0, 24])
def test_a_pass_has_every_row_once_across_restarts(corpus, kind, shuffle_buffer, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", 100)
    batches = restarted(corpus[kind], 6, [(3, 2, 0), (4, 3, 0), (3, 1, 0), (10, 6, 0)], shuffle_buffer=shuffle_buffer)
    assert as_text(itertools.chain(*batches[:10])) == as_text(itertools.chain(*batches[10:])) == as_text(corpus[kind])


def test_everything_at_once_with_workers(corpus):
    sources = [corpus["parquet"], corpus["jsonl"].filter(lambda row: random.random() < 0.8), numbers(20, 100)]
    options = {"lanes": 6, "weights": [3, 2, 1], "shuffle_buffer": 54, "transform": noisy_tokens, "pack_to": 7}
    expected, _ = job(sources, 12, 12, **options)
    assert restarted(sources, 12, [(3, 2, 2), (5, 3, 0), (4, 1, 1)], **options) == expected


def test_large_json_lines_are_cut_by_their_bytes(corpus, monkeypatch):
    monkeypatch.setattr(files, "_COUNTED_BYTES", 100)
    monkeypatch.setattr(files, "_PIECE_BYTES", 90)
    lanes = by_lane(restarted(corpus["jsonl"], 6, LEGS), 6)
    assert [number for lane in lanes for number in dict.fromkeys(row["id"] for row in lane)] == list(range(60))


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"text": "2020-01-01" if n else "a", "number": n or 0.5, "list": [] if n else [1]},
        lambda n: {"sparse": {"a": n}} if n % 7 == 0 else {"nothing": None},
        lambda n: {"mixed": {"a": n} if n % 2 else "text"},
    ],
)
def test_json_values_do_not_depend_on_their_piece(tmp_path, row):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row(n)) + "\r\n" for n in range(12)))
    rows = datasets.IterableDataset.from_json(str(path), split="train", cache_dir=str(tmp_path / "cache"))
    assert job(rows, 12, 1)[0] == [list(rows)]


def twice(batch):
    return {"id": [number for number in batch["id"] for _ in range(2)]}


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.map(lambda row: {"double": 2 * row["id"]}).filter(lambda row: row["id"] % 5),
        lambda rows: rows.map(twice, batched=True, batch_size=3, remove_columns="text"),
        lambda rows: rows.select_columns("id").with_format("torch"),
        lambda rows: rows.rename_column("text", "words"),
        lambda rows: datasets.Dataset.from_list(list(rows)).to_iterable_dataset(num_shards=12),
    ],
)
def test_steps_that_work_row_by_row_are_kept(corpus, change, caplog):
    stream = change(corpus["parquet"])
    steps = len(list(stream)) // 6
    batches = restarted(stream, 6, [(3, 2, 0), (steps - 3, 3, 0)])
    assert as_text(itertools.chain(*batches)) == as_text(stream)
    assert "cannot be cut" not in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.skip(5).take(48),
        lambda rows: rows.map(lambda row, index: {"index": index}, with_indices=True),
        lambda rows: datasets.concatenate_datasets([rows.take(12), rows.skip(30)]),
    ],
)
def test_other_steps_are_replayed_with_a_warning(corpus, change, caplog):
    stream = change(corpus["parquet"])
    rows = list(stream)
    assert list(itertools.chain(*restarted(stream, 3, [(4, 3, 0), (len(rows) // 3 - 3, 1, 0)]))) == rows + rows[:3]
    assert "cannot be cut into lanes" in caplog.text


@pytest.mark.parametrize(
    "cut",
    [
        lambda rows, lane, lanes: rows.shard(lanes, lane),
        lambda rows, lane, lanes: rows.shard(lanes, lane).shuffle(seed=1, buffer_size=5),
        lambda rows, lane, lanes: split_dataset_by_node(rows, lane, lanes),
    ],
)
def test_a_function_may_return_a_datasets_stream(corpus, cut):
    batches = restarted(lambda lane, lanes: cut(corpus["csv"], lane, lanes), 6, [(3, 1, 0), (7, 2, 0)], lanes=2)
    assert ids(batches) == list(range(60))


def test_what_the_ranks_could_not_agree_on_is_refused(corpus):
    rows = corpus["parquet"]
    for stream, match in [
        (rows.shuffle().map(dict), "pass shuffle_buffer="),
        (datasets.concatenate_datasets([rows, rows.shuffle()]), "pass shuffle_buffer="),
        (datasets.interleave_datasets([rows, rows], [0.5, 0.5]), "as a list, with weights="),
        (split_dataset_by_node(rows, 0, 2), "Pass the whole stream"),
        ({"train": rows}, r'source\["train"\]'),
    ]:
        with pytest.raises(UsageError, match=match):
            ElasticStream(stream, 6)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_fewer_rows_than_lanes_are_refused_at_once_on_every_rank(corpus, kind):
    with pytest.raises(UsageError, match="smaller lanes="):
        ElasticStream(corpus[kind], 64, dp_rank=1, dp_size=64)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_files_may_move_but_not_change(tmp_path, kind):
    _, state = job(write_files(tmp_path / "a", kind, [20, 20], first=10), 4, 2)
    assert ids(job(write_files(tmp_path / "b", kind, [20, 20], first=10), 4, 1, state=state)[0]) == [12, 22, 32, 42]
    for name, sizes, first in [("more", [20, 20, 4], 10), ("longer", [20, 24], 10), ("other", [20, 20], 19)]:
        with pytest.raises(StateMismatchError, match="sources have changed"):
            job(write_files(tmp_path / name, kind, sizes, first), 4, 1, state=state)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_late_resume_reads_no_more_than_an_early_one(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", 500)
    seen = []
    rows = write_files(tmp_path, kind, [1000], group=50).filter(lambda row: not seen.append(row["id"]))
    stream, states = ElasticStream(rows, 10, lanes=1, collate_fn=list), []
    for steps in (5, 90):
        take(stream, steps)
        states.append(copy.deepcopy(stream.state_dict()))
    for state in states:
        seen.clear()
        assert job(rows, 10, 1, state=state, lanes=1)[0][0][0]["id"] == 10 * state["steps"]
        assert len(seen) < 80


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_lanes_hold_no_file_open(corpus):
    stream = ElasticStream([corpus["parquet"], corpus["jsonl"]], 30, collate_fn=list)
    before = len(os.listdir("/proc/self/fd"))
    take(stream, 1)
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.slow
def test_spawned_workers(corpus):
    sources, options = [corpus["parquet"], corpus["jsonl"]], {"transform": noisy_tokens, "pack_to": 4}
    assert job(sources, 6, 4, num_workers=1, multiprocessing_context="spawn", **options) == job(
        sources, 6, 4, **options
    )


def test_the_manual_s_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write_files(tmp_path / "corpus", "parquet", [100], text=lambda number: f"text {number}" * 9)
    page = (Path(__file__).parents[2] / "docs" / "streams.md").read_text()
    loop, functions = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    seen = []
    names = {"run": "run", "model": mlp(), "tokenize": str.encode, "train_on": lambda rows: seen.append(rows.tolist())}
    for steps in (12, 12):
        exec(loop, names := {**names, "steps": steps})
    assert seen[12:] == seen[10:12]
    for lane in range(4):
        (tmp_path / "corpus" / f"lane-{lane}.txt").write_text("".join(f"{lane} {n}\n" for n in range(500)))
    exec(functions, names)
    take(names["stream"], 1)
    state, expected = names["stream"].state_dict(), take(names["stream"], 1)
    names["stream"].load_state_dict(state)
    assert take(names["stream"], 1) == expected
