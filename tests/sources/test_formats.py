"""Weights that other tools wrote, in any store and into any layout."""

import logging
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dist_ckpt import Checkpointer, CheckpointNotFoundError, CorruptCheckpointError, UsageError
from dist_ckpt.storage import open_store
from tests.accelerator.jobs import on_device
from tests.sources.formats import FORMATS, write
from tests.state.jobs import assert_refused, look, mlp, restore, save
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import Trainer, assert_same, whole

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def tied(seed):
    torch.manual_seed(seed)
    model = mlp(bias=False)
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("kind", FORMATS)
def test_bare_weights_go_into_the_one_module(run, tmp_path, kind):
    saved, trainer = Trainer().train(1).model, Trainer(seed=1).train(1)
    source, others = write(kind, saved.state_dict(), tmp_path / "source"), look(trainer.optimizer.state_dict())
    for options in ({}, {"only": "model", "low_memory": False}):
        restored = restore(run, trainer.state, source=source, read_back=True, **options)
        assert (restored.step, restored.has_checksums, restored.location) == (0, False, str(source))
        assert_same((look(trainer.model), look(trainer.optimizer.state_dict())), (look(saved), others))
        trainer.model[0].weight.data.zero_()


def test_each_rank_reads_only_its_part(run, tmp_path):
    saved = mlp(3, 300)
    sources = [write(kind, saved.state_dict(), tmp_path / kind) for kind in ("indexed", "torch", "legacy", "dcp")]

    def load(rank):
        shares = []
        for source in sources:
            model, events = mlp(3, 300), []
            torch.distributed.fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
            with Checkpointer(run, {"model": model}, on_event=events.append) as ckpt:
                ckpt.restore(source=source)
            assert_same(look(model), look(saved))
            shares.append(events[-1].bytes)
        return shares

    assert run_ranks(3, load) == [[300 * 301 * 4] * 4] * 3


def test_large_files_that_are_not_in_the_page_cache(run, tmp_path):
    """They are read with direct I/O, by several threads and in several requests for each tensor."""
    saved, model = (nn.Sequential(nn.Linear(1501, 1499), mlp(70, 3), mlp(4, 601)) for _ in range(2))
    save_file(saved.state_dict(), file := tmp_path / "w.safetensors")
    with open(file, "rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    restore(run, {"model": model}, source=file)
    assert_same(look(model), look(saved))


def test_columns_and_strides(run, tmp_path):
    base = torch.randn(6, 10)
    weights = {
        "transposed": base.t(),
        "view": base[1:5, 2:9:2],
        "expanded": torch.arange(5).expand(3, 5),
        "channels": torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
        "wide": torch.randn(2, 300_000),
        "empty": torch.empty(3, 0),
    }
    sources = [write(kind, weights, tmp_path / kind) for kind in ("torch", "legacy", "dcp")]

    def load(rank):
        mesh = init_device_mesh("cpu", (3,))
        for source in sources:
            model, events = nn.Module(), []
            for name, one in weights.items():
                model.register_buffer(
                    name, distribute_tensor(torch.zeros(one.shape, dtype=one.dtype), mesh, [Shard(1)])
                )
            with Checkpointer(run, {"model": model}, on_event=events.append) as ckpt:
                ckpt.restore(source=source, read_back=True)
            assert_same(look(model), look(weights))
            assert events[-1].bytes < 0.34 * weights["wide"].nbytes

    run_ranks(3, load)


@pytest.mark.parametrize(
    "store",
    [
        "s3_location",
        "sftp_location",
        *(pytest.param(f"{cloud}_location", marks=pytest.mark.slow) for cloud in ("gcs", "azure")),
    ],
)
def test_other_stores(run, tmp_path, request, store):
    saved, root = mlp(2, 64), request.getfixturevalue(store)
    for kind in ("safetensors", "indexed", "torch", "dcp"):
        source, folder = write(kind, saved.state_dict(), tmp_path / kind), open_store(f"{root}/{kind}")
        for file in (tmp_path / kind).iterdir():
            folder.put(file.name, file.read_bytes())
        url = f"{root}/{kind}/{source.name if source.is_file() else ''}"

        def load(rank, url=url):
            for low_memory in (None, True):
                model = mlp(2, 64)
                restore(run, {"model": model}, source=url, low_memory=low_memory)
                assert_same(look(model), look(saved))

        run_ranks(2, load) if store == "s3_location" else load(0)
    assert_refused(run, {"model": mlp()}, "no checkpoint", CheckpointNotFoundError, source=f"{root}/typo.pt")


def test_onto_a_device(run, tmp_path):
    saved = mlp()
    source = write("indexed", saved.state_dict(), tmp_path / "source")

    def load(device):
        model = mlp(width=6).to(device)
        expected = {name: one.cpu() for name, one in model.state_dict().items()}
        restore(run, {"model": model}, source=source, allow_grow=True, read_back=True)
        for name, one in saved.state_dict().items():
            expected[name][tuple(map(slice, one.shape))] = one
        assert_same({name: one.cpu() for name, one in model.state_dict().items()}, expected)

    on_device(load)


def test_shards_of_the_hugging_face_writer(run, tmp_path):
    def write_shards(rank):
        model = Trainer("fsdp").model
        dcp.save(model.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
        return whole(dict(model.state_dict()))

    saved, state = run_ranks(3, write_shards)[0], {"model": Trainer(seed=1).model}
    restore(run, state, source=tmp_path)
    assert_same(look(state["model"]), saved)
    first, _, last = sorted(tmp_path.glob("*.safetensors"))
    last.unlink()
    assert_refused(run, state, "has shape", source=tmp_path)
    assert_refused(run, state, "hide a missing file", UsageError, source=tmp_path, allow_grow=True)
    first.unlink()
    assert_refused(run, state, "all ranks of one save", CorruptCheckpointError, source=tmp_path)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_the_prefixes_of_wrappers_are_taken_off(run, tmp_path, prefix, is_renamed):
    saved, model = mlp(), mlp()
    torch.save({prefix + name: one for name, one in saved.state_dict().items()}, tmp_path / "w.pt")
    restore(run, {"model": model}, source=tmp_path / "w.pt", rename={prefix: ""} if is_renamed else None)
    assert_same(look(model), look(saved))


def test_a_module_s_own_child_named_module_keeps_its_name(run, tmp_path):
    saved, model = (nn.ModuleDict({"module": mlp()}) for _ in range(2))
    restore(run, {"model": model}, source=write("torch", saved.state_dict(), tmp_path / "source"))
    assert_same(look(model), look(saved))


def test_tied_weights(run, tmp_path):
    saved, file = tied(0), tmp_path / "w.safetensors"
    weight = saved[0].weight.detach()
    for listed in ({"0.weight": weight}, {"1.weight": weight}, {"0.weight": weight, "1.weight": weight.clone()}):
        save_file(listed, file)
        model = tied(1)
        assert not restore(run, {"model": model}, source=file).missing
        assert_same(look(model), look(saved))
    save_file({"0.weight": weight, "1.weight": weight + 1}, file)
    assert_refused(run, {"model": tied(1)}, "one tied tensor here", source=file)
    save_model(saved, str(file))
    save(tmp_path / "ours", {"model": saved})
    assert dist_ckpt("export", tmp_path / "ours", tmp_path / "export").code == 0
    for source in (file, tmp_path / "export"):
        restore(run, {"model": (untied := mlp(bias=False))}, source=source)
        assert_same(look(untied), look(saved))


def test_bare_weights_need_only_if_there_are_several_modules(run, tmp_path):
    saved, state = mlp(), {"model": mlp(), "ema": mlp()}
    source, before = write("torch", saved.state_dict(), tmp_path / "source"), look(state["model"])
    assert_refused(run, state, "several modules.*only=", UsageError, source=source)
    assert_refused(run, state, "step 0", CheckpointNotFoundError, source=source, only="ema", which="best")
    restore(run, state, source=source, only="ema")
    assert_same(look(state), {"model": before, "ema": look(saved)})


def test_dtypes(run, tmp_path):
    saved, state = mlp().bfloat16(), {"model": mlp()}
    source = write("safetensors", saved.state_dict(), tmp_path / "source")
    assert_refused(run, state, "allow_cast", source=source)
    restore(run, state, source=source, allow_cast=True)
    assert_same(look(state["model"]), look(saved.float()))


def test_a_job_goes_on_in_its_own_run_and_takes_over_no_other(run, tmp_path):
    source = write("torch", {"model": mlp().state_dict(), "step": torch.tensor(7)}, tmp_path / "source")

    def job():
        model = mlp()
        with Checkpointer(run, {"model": model}) as ckpt:
            restored = ckpt.restore() or ckpt.restore(source=source)
            ckpt.save(restored.step + 1)
        return restored.step, restored.has_checksums

    assert [job(), job()] == [(7, False), (8, True)]
    with Checkpointer(run, {"model": mlp()}) as ckpt:
        ckpt.restore(source=source)
        with pytest.raises(UsageError, match="has not restored one in full"):
            ckpt.save(8)


def test_another_tool_s_checkpoints_in_the_location(run, caplog):
    for name in ("checkpoint-500", "step-1000", "step-90"):
        Path(run, name).mkdir(parents=True)
    state = {"model": mlp()}
    with caplog.at_level(logging.WARNING):
        assert restore(run, state) is None
        assert f"source='{run}/step-1000'" in caplog.text
        assert_refused(f"{run}-new", state, "step-1000", CheckpointNotFoundError, source=run)
        save(run, state)
        caplog.clear()
        assert restore(run, state, source=run).has_checksums and not caplog.text
