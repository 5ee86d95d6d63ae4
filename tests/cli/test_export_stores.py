"""Where an export may go, on real servers."""

import io
import os
import subprocess
import sys
import uuid

import pytest
import torch
from safetensors.torch import load
from torch import nn

from dist_ckpt import Checkpointer
from dist_ckpt.storage import open_store
from tests.state.jobs import mlp, save
from tests.support import s3
from tests.support.commands import dist_ckpt
from tests.support.training import assert_same

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gcs", "azure", "sftp")]


@pytest.fixture(params=["s3", "memory", *SLOW])
def out(request):
    kind = request.param
    root = f"memory://{uuid.uuid4().hex}" if kind == "memory" else request.getfixturevalue(f"{kind}_location")
    return f"{root}/é [1]"


def files(out):
    store = open_store(out)
    return {name: store.read(name, size) for name, size in store.sizes().items()}


def test_an_export_to_a_url_is_whole_or_absent(run, out, request):
    model = nn.Sequential(nn.Linear(1500, 1500), nn.Linear(4, 4))  # more than one part of an upload
    model[1].bias.data[0] = 1e5
    save(run, {"model": model})
    open_store(out).put("notes.txt", b"mine")
    overflowing = ["--dtype", "fp16", "--max-shard-size", "1MB", "--overwrite"]
    assert "too large" in dist_ckpt("export", run, out, *overflowing).err
    assert files(out) == {"notes.txt": b"mine"}

    ran = dist_ckpt("export", run, f"{out}/", "--max-shard-size", "1MB")
    assert ran.code == 0, ran.err
    sharded = files(out)
    assert len(sharded) == 4 and "pass --overwrite" in dist_ckpt("export", run, out).err
    assert dist_ckpt("export", run, out, *overflowing).code == 2 and files(out) == sharded

    for words in (["--dtype", "bf16"], []):
        ran = dist_ckpt("export", run, out, "--overwrite", *words)
        assert ran.code == 0, ran.err
    single = files(out)
    assert sorted(single) == ["model.safetensors", "notes.txt"]
    assert_same(load(single["model.safetensors"]), dict(model.state_dict()))
    if out.startswith("s3:"):
        client = s3.client(request.getfixturevalue("s3_endpoint"))
        assert not client.list_multipart_uploads(Bucket="bucket").get("Uploads")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_torch_formats_and_options_for_the_output_alone(run, s3_location, s3_endpoint, monkeypatch):
    save(run, {"model": (model := mlp())})
    with monkeypatch.context() as patch, s3.reserved_port() as closed:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed}")
        for target, kind in ((f"{s3_location}/state.pt", "torch"), (s3_location, "dcp")):
            ran = dist_ckpt("export", run, target, "--format", kind, "--dst-option", f"endpoint_url={s3_endpoint}")
            assert ran.code == 0, ran.err
    found = files(s3_location)
    assert sorted(found) == [".metadata", "__0_0.distcp", "state.pt"]
    assert_same(torch.load(io.BytesIO(found["state.pt"]))["model"], dict(model.state_dict()))
    assert "Give its name" in dist_ckpt("export", run, "s3://bucket", "--format", "torch").err


def test_the_folders_of_a_run_are_refused(location):
    save(location, {"model": mlp()})
    store = open_store(location)
    before = sorted(store.names())
    for inner in ("", "pins", "generations/x", "step-00000009-g1-9", before[-1]):
        ran = dist_ckpt("export", location, store.url_of(inner), "--overwrite")
        assert ran.code == 2 and sorted(store.names()) == before, inner
    assert dist_ckpt("export", location, store.url_of("export")).code == 0


def test_a_cast_mean_needs_no_torch(run, tmp_path):
    with Checkpointer(run, {"model": mlp()}) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    script = "import sys; sys.modules['torch'] = None; from dist_ckpt.cli import main; main()"
    words = ["export", run, tmp_path / "out", "--dtype", "bf16", "--average-last", "2"]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


@pytest.mark.slow
def test_gcs_goes_on_after_a_lost_reply(run, gcs_location, monkeypatch):
    from dist_ckpt.storage.clouds.gcs import _ResumableUpload

    put, lost = _ResumableUpload._put, [ConnectionResetError()]

    def losing(*given):
        reply = put(*given)
        if lost:
            raise lost.pop()
        return reply

    monkeypatch.setattr(_ResumableUpload, "_put", losing)
    save(run, {"model": (model := nn.Linear(400, 400))})
    assert dist_ckpt("export", run, gcs_location).code == 0 and not lost
    assert_same(load(files(gcs_location)["model.safetensors"]), dict(model.state_dict()))
