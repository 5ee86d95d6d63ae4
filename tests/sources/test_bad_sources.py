"""A source that is damaged, or that would run code, is a clear error and changes nothing."""

import json
import os
import pickle
import struct
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_ckpt import CheckpointError, CorruptCheckpointError, UnsupportedStateError, UsageError
from dist_ckpt.sources.foreign.checkpoint import ForeignCheckpoint
from dist_ckpt.sources.foreign.finding import find_foreign
from dist_ckpt.storage import open_store
from tests.sources.formats import FORMATS, largest_file, write
from tests.state.jobs import assert_refused, look, mlp, restore
from tests.support.ranks import run_ranks
from tests.support.training import Trainer, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def leave_marker(path):
    open(path, "w").close()


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return leave_marker, (self.path,)


def assert_damaged(run, source, cause):
    assert_refused(run, {"model": mlp()}, cause, CorruptCheckpointError, source=source)


@pytest.mark.parametrize("kind", ["torch", "legacy", "bin", "dcp", "metadata"])
def test_no_code_runs(run, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker, saved, state = tmp_path / "marker", mlp(), {"model": mlp(), "notes": {}}
    content = {"model": saved.state_dict(), "notes": {"payload": Payload(marker)}}
    source = write(kind.replace("metadata", "dcp"), content, tmp_path / "source")
    if kind == "metadata":
        (source / ".metadata").write_bytes(pickle.dumps(Payload(marker)))
    with torch.serialization.safe_globals([leave_marker]):
        assert_refused(run, state, "leave_marker.*could run code", UnsupportedStateError, source=source)
    if kind == "dcp":  # each value is a pickle of its own, so the others can be had
        restore(run, state, source=source, only="model")
        assert_same(look(state["model"]), look(saved))
    assert not marker.exists()


@pytest.mark.parametrize("kind", sorted(FORMATS.keys() - {"both"}))
def test_a_file_that_is_cut_short_or_missing(run, tmp_path, kind):
    source = write(kind, mlp().state_dict(), tmp_path / "source")
    file = largest_file(source)
    for size in (file.stat().st_size - 1, file.stat().st_size // 2, 5, 0):
        os.truncate(file, size)
        assert_damaged(run, source, "cut short")
    if source.is_dir() and kind != "bin":
        file.resolve().unlink()
        assert_damaged(run, source, "missing")


def test_damage_that_one_rank_meets_reaches_all(run, tmp_path):
    weights = Trainer().model.state_dict()
    sources = [write(kind, weights, tmp_path / kind) for kind in ("safetensors", "torch", "dcp")]

    def load(rank):
        plan = ForeignCheckpoint._plan

        def cut_short_meanwhile(checkpoint, reads):
            fetch = plan(checkpoint, reads)
            if rank == 2 and reads:
                os.truncate(file := largest_file(source), file.stat().st_size - 1)
            return fetch

        ForeignCheckpoint._plan = cut_short_meanwhile
        for source in sources:
            state = {"model": Trainer("fsdp", seed=1).model}
            assert_refused(run, state, "while it was being read", CorruptCheckpointError, source=source)

    run_ranks(3, load)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"a": ([4], [0, 16]), "b": ([4], [8, 24])}, "overlap"),
        ({"a": ([2**38], [0, 2**40])}, "instead of"),
        ({"a": ([2**38], [0, 24])}, "bytes for the shape"),
        ({"a": ([2**62, 2**62], [0, 24])}, "absurd shape"),
        ({"a": ([-6], [0, 24])}, "absurd shape"),
        ({"a": ([6], [-24, 0])}, "overlap"),
        ({"a": ("6", [0, 24])}, "list of integers"),
    ],
)
def test_absurd_safetensors_headers(run, tmp_path, entries, cause):
    table = {name: {"dtype": "F32", "shape": shape, "data_offsets": at} for name, (shape, at) in entries.items()}
    text, file = json.dumps(table).encode(), tmp_path / "w.safetensors"
    file.write_bytes(struct.pack("<Q", len(text)) + text + bytes(24))
    assert_damaged(run, file, cause)
    file.write_bytes(struct.pack("<Q", 2**60) + text)
    assert_damaged(run, file, "claims a header")


@pytest.mark.parametrize(
    "path",
    [
        "../outside.safetensors",
        "{}/outside.safetensors",
        "a/../../outside.safetensors",
        "file://{}/outside.safetensors",
        3,
    ],
)
def test_an_index_stays_in_its_folder(run, tmp_path, path):
    weights, path = mlp().state_dict(), path.format(tmp_path) if isinstance(path, str) else path
    write("safetensors", weights, tmp_path / "file").rename(tmp_path / "outside.safetensors")
    source = write("indexed", weights, tmp_path / "source")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(weights, path)}))
    assert_damaged(run, source, "outside its folder")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda info, entry: setattr(info, "relative_path", "../source/__0_0.distcp"), "outside its folder"),
        (lambda info, entry: setattr(info, "length", 2**50), "should have data"),
        (lambda info, entry: setattr(info, "length", info.length + 9), "overlap"),
        (lambda info, entry: setattr(entry, "size", torch.Size([2**20, 2**20])), "do not make up"),
        (lambda info, entry: setattr(entry.chunks[0], "sizes", torch.Size([2**20, 2**20])), "too few bytes"),
        (lambda info, entry: entry.chunks.append(entry.chunks[0]), "stored twice"),
        (lambda info, entry: setattr(entry.properties, "dtype", torch.int32), "does not have the tensor"),
    ],
)
def test_absurd_dcp_metadata(run, tmp_path, change, cause):
    source = write("dcp", mlp().state_dict(), tmp_path / "source")
    metadata = pickle.loads((source / ".metadata").read_bytes())
    index, info = min(metadata.storage_data.items(), key=lambda item: item[1].offset)
    change(info, metadata.state_dict_metadata[index.fqn])
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(run, {"model": mlp()}, cause, CorruptCheckpointError, source=source, allow_cast=True)


def test_absurd_pickles(run, tmp_path):
    file, nested, loop = tmp_path / "w.pt", [], []
    for _ in range(60):
        nested = [nested, nested]
    loop.append(loop)
    for value in (nested, loop):
        torch.save({"model": mlp().state_dict(), "value": value}, file)
        assert_damaged(run, file, "beyond reason")
    torch.save({"w": torch.zeros(77)}, file)
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    for pickled, cause in (
        (records["w/data.pkl"].replace(b"K\x00KM\x85", b"K\x01KM\x85"), "reaches past"),
        (b"\x80\x02}r\xff\xff\xff\x0f.", "bad LONG_BINPUT"),
    ):
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in (records | {"w/data.pkl": pickled}).items():
                archive.writestr(name, data)
        assert_damaged(run, file, cause)


def test_what_is_no_single_checkpoint(run, tmp_path):
    state, weights = {"model": mlp()}, mlp().state_dict()
    file = write("safetensors", weights, tmp_path / "twice")
    file.with_name("other.safetensors").write_bytes(file.read_bytes())
    assert_refused(run, state, "both hold", UsageError, source=file.parent)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    assert_damaged(run, file, "git lfs pull")
    (write("dcp", weights, tmp_path / "dcp") / ".metadata").unlink()
    assert_damaged(run, tmp_path / "dcp", "incomplete")
    torch.save(mlp(), tmp_path / "whole.pt")
    assert_refused(run, state, "Sequential", UnsupportedStateError, source=tmp_path / "whole.pt")
    torch.save(torch.ones(1), tmp_path / "tensor.pt")
    assert_refused(run, state, "does not hold a dict", UsageError, source=tmp_path / "tensor.pt")
    assert_refused(run, state, "several checkpoints", UsageError, source=tmp_path)


@pytest.mark.parametrize("kind", ["safetensors", "torch", "legacy", "dcp"])
def test_any_changed_byte_is_read_or_is_our_error(tmp_path, kind):
    source = write(kind, mlp(1).state_dict(), tmp_path / "source")
    file = source / ".metadata" if kind == "dcp" else source
    sound = file.read_bytes()

    @settings(max_examples=60)
    @given(st.integers(0, len(sound) - 1), st.integers(0, 255))
    def check(at, byte):
        file.write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
        try:
            assert isinstance(find_foreign(open_store(source)).catalog.state, dict)
        except CheckpointError as error:
            assert str(tmp_path) in str(error)

    check()
