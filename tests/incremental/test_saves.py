"""An incremental save writes what changed, misses no change, and leaves checkpoints that stand alone."""

import errno
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import Checkpointer, Preempted, StorageError, UsageError
from dist_ckpt.format import packing
from dist_ckpt.run import commit, incremental
from dist_ckpt.storage.buffers import MIB
from tests.incremental.support import Job, disk_bytes, files_of, groups, rot
from tests.support.commands import dist_ckpt
from tests.support.proxy import ALWAYS, Proxy
from tests.support.ranks import run_ranks
from tests.support.runs import folder_of
from tests.support.training import assert_same, snapshot


def test_after_two_saves_only_what_changed_is_written(location):
    with Job(location) as job:
        job.save(*range(1, 7))
    assert job.cloned() == [3, 4, 5, 6]
    assert all(job.commits[step].written_bytes < 60_000 for step in job.cloned())
    for step, event in job.commits.items():
        stored = folder_of(location, step).sizes()
        assert event.written_bytes + event.cloned_bytes == event.bytes == sum(stored.values()) - stored["manifest.json"]
        assert job.check(step) == step
    assert dist_ckpt("verify", location, "--all").code == 0


def test_s3_copies_on_the_server(s3_endpoint, s3_location):
    with Proxy(s3_endpoint) as proxy, Job(s3_location, storage_options=proxy.options) as job:
        job.save(1, 2)
        copies = proxy.add("count", "PUT", ALWAYS, header="x-amz-copy-source")
        job.save(3)
    assert copies.hits >= 1 and job.cloned() == [3] and job.check() == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 3, 5, 7], [2, 4, 6]]),
        ({"keep_last": 2}, [[6], [7]]),
        ({"keep_last": 9, "keep_every": 3}, [[1, 5], [2, 4, 7], [3], [6]]),
    ],
)
def test_two_copies_alternate_and_keep_every_has_its_own(run, options, expected):
    with Job(run, **options) as job:
        job.save(*range(1, 8))
    assert sorted(map(len, groups(run))) == sorted(map(len, expected))
    assert not any(step + 1 in group for group in groups(run) for step in group)
    assert all([step] in groups(run) for step in (3, 6) if "keep_every" in options)


def test_keep_last_1_needs_only_one_copy(run):
    with Job(run, keep_last=1) as job:
        job.save(1, 2, 3)
    assert job.cloned() == [2, 3] and job.check() == 3


def test_a_step_that_is_saved_twice_shares_nothing_with_the_step_before(run):
    with Job(run, keep_last=2) as job:
        job.save(1, 2, 3, 3)
    assert groups(run) == [[2], [3]]


def test_a_generation_begins_with_a_whole_save(run):
    with Job(run) as job:
        job.save(1, 2, 3)
        job.ckpt.restore(2)
        job.save(13, 14, 15)
    with Job(run) as restarted:
        restarted.ckpt.restore()
        restarted.save(16)
    assert job.cloned() == [3, 15] and restarted.cloned() == []


def test_a_failed_save_is_no_origin(run):
    with Job(run, keep_last=1) as job:
        job.save(1)
        job.weights["base0"] += 1
        with mock.patch.object(commit, "check_reports", side_effect=StorageError("No.")), pytest.raises(StorageError):
            job.save(2)
        job.weights["base0"].copy_(job.saved[1]["base0"])
        job.save(3)
    assert job.cloned() == [3] and job.check() == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights["base1"].data[-1:].neg_(),
        lambda weights: weights["base1"].numpy().view("uint8").__setitem__(70_001, 7),
        lambda weights: weights.update(base1=weights["base2"].clone()),
        lambda weights: weights.update(base0=weights["base1"], base1=weights["base0"]),
        lambda weights: weights.update(base1=weights["base1"].view(torch.int32)),
        lambda weights: weights.update(base1=weights["base1"].view(2, -1)),
        lambda weights: weights.update(another=weights.pop("base1")),
    ],
    ids=["through data", "through numpy", "replaced", "swapped", "other dtype", "other shape", "renamed"],
)
def test_a_frozen_tensor_that_changes_is_saved(run, change):
    with Job(run, keep_last=2) as job:
        job.save(1, 2, 3)
        change(job.weights)
        for step in range(4, 9):
            assert job.save(step).check() == step
    assert job.commits[8].written_bytes < 60_000


@pytest.mark.parametrize("seed", range(3))
def test_any_pattern_of_changes(run, seed, monkeypatch):
    """Files of 3 MiB, so that tensors span several."""
    monkeypatch.setattr(packing, "FILE_BYTES", 3 * MIB)
    monkeypatch.setattr(packing, "_LARGE_BYTES", 2 * MIB)
    monkeypatch.setattr(packing, "_MAX_SMALL_FILES", 5)
    rng, dtypes = random.Random(seed), (torch.uint8, torch.bfloat16, torch.float64, torch.float32)
    sizes = [rng.choice((1, 3, 999, 70_001, 600_001)) for _ in range(8)]
    weights = {f"t{at}": torch.zeros(size, dtype=rng.choice(dtypes)) for at, size in enumerate(sizes)}
    weights |= {"adapter": torch.zeros(3), "transposed": torch.zeros(700, 900).t()}
    with Job(run, {"weights": weights}, keep_last=rng.choice((1, 2))) as job:
        for step in range(1, 11):
            for tensor in rng.sample(list(weights.values()), rng.choice((0, 0, 1, 3))):
                tensor[rng.randrange(len(tensor))] = rng.randrange(2)  # it may return to what it was
            assert job.save(step).check() == step
    assert job.cloned()
    assert all(load_file(path) for path in files_of(run, 10) if path.suffix == ".safetensors")


def test_a_few_rows_of_a_large_tensor_cost_one_mebibyte(run):
    with Job(run, {"weights": {"adapter": torch.zeros(1), "table": torch.rand(3072, 1024)}}) as job:
        for step in range(1, 6):
            job.weights["table"][300:310] += 1
            job.save(step)
    assert job.commits[5].written_bytes < 1.1 * MIB and job.check() == 5


def fine_tune(rank, run, layout, until, stop_at=None):
    """The first layers are unfrozen at step 5. A fused optimizer changes weights without counting a new version."""
    torch.manual_seed(0)
    model, written = nn.Sequential(*(nn.Linear(200, 200) for _ in range(8))), {}
    model[:7].requires_grad_(False)
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=layout != "fsdp")

    def note(event):
        if event.kind == "committed":
            written[event.step] = event.cloned_bytes

    state = {"model": model, "optimizer": optimizer}
    with Checkpointer(run, state, incremental=True, keep_last=2, on_event=note) as ckpt:
        restored = ckpt.restore()
        for step in range(restored.step + 1 if restored else 1, until + 1):
            model[:2].requires_grad_(step >= 5)
            model(torch.full((2, 200), float(step))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ckpt.save_async(step)
    return snapshot(model, optimizer), written


@pytest.mark.parametrize("layout", ["fsdp", "replicas"])
def test_layers_that_are_unfrozen_later_and_another_world_size(run, layout):
    trained, cloned = run_ranks(3, fine_tune, run, layout, 8)[0]
    layer = 200 * 201 * 4
    assert cloned[3] > 7 * layer and cloned[8] > 5 * layer
    assert_same(run_ranks(2, fine_tune, run, layout, 8)[0][0], trained)


def test_a_checkpoint_stands_alone(run, tmp_path):
    with Job(run) as job:
        job.save(*range(1, 6))
    shutil.copytree(folder_of(run, 3).url, tmp_path / "copy")
    for step in (1, 3):
        shutil.rmtree(folder_of(run, step).url)
    assert job.check() == 5 and job.check(source=tmp_path / "copy") == 3


@pytest.mark.parametrize("code", [errno.EPERM, errno.EMLINK, errno.ENOSPC, errno.EIO])
def test_a_link_that_fails_means_a_write(run, code, caplog):
    link = os.link

    def refuse_shards(source, target):
        if source.endswith(".safetensors"):
            raise OSError(code, os.strerror(code))
        link(source, target)

    with Job(run) as job, mock.patch("os.link", refuse_shards):
        job.save(1, 2, 3, 4)
    assert job.cloned() == [] and job.check() == 4
    assert caplog.text.count("cannot be cloned are written") == 1


@pytest.mark.parametrize("action", [501, 403, (200, "InternalError"), "lost reply"], ids=str)
def test_a_copy_that_fails_means_a_write(s3_endpoint, s3_location, action, monkeypatch):
    monkeypatch.setattr("dist_ckpt.storage.s3.store._CLONE_RETRY_SECONDS", 0.1)
    with Proxy(s3_endpoint) as proxy, Job(s3_location, storage_options=proxy.options) as job:
        rule = proxy.add(action, "PUT", ALWAYS, header="x-amz-copy-source")
        job.save(1, 2, 3)
    assert rule.hits and job.cloned() == [] and job.check() == 3


def test_a_store_that_cannot_clone_says_so_once(tmp_path, caplog):
    with Job(f"memory://{tmp_path.name}/run") as job:
        job.save(1, 2, 3, 4)
    assert job.cloned() == [] and job.check() == 4
    assert caplog.text.count("no links and no server-side copy") == 1


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 5000)], ids=["removed", "cut short"])
def test_an_origin_that_is_not_whole_does_not_fail_even_a_hurried_save(run, harm):
    with Job(run) as job, pytest.raises(Preempted):
        job.save(1, 2)
        harm(files_of(run, 1)[0])
        job.saved[3] = job.saved[2]
        job.ckpt._job.save_and_stop(3, None)
    assert job.check(3) == 3


@pytest.mark.parametrize("step", [4, 5])
def test_one_bad_file_leaves_a_checkpoint(run, step):
    with Job(run, keep_last=2) as job:
        job.save(*range(1, 6))
    rot(files_of(run, step)[0])
    assert job.check() == 9 - step


@pytest.mark.parametrize("victim", range(3))
def test_damage_is_found_in_rotation(run, victim, monkeypatch, caplog):
    """A save reads back only one of four files."""
    monkeypatch.setattr(incremental, "_CHECKED_BYTES", 1)
    monkeypatch.setattr(incremental, "_CHECKED_SHARE", 1e9)
    monkeypatch.setattr(packing, "_LARGE_BYTES", 100_000)
    with Job(run, keep_last=1) as job:
        job.save(1, 2, 3, 4)
        rot(files_of(run, 4)[victim])
        job.save(5, 6, 7, 8, 9)
    assert job.check() == 9 and caplog.text.count("is damaged, so it is written anew") == 1


def test_list_and_prune_tell_the_truth(run):
    with Job(run) as job:
        job.save(*range(1, 7))
    listed = dist_ckpt("list", run, "--json").json
    assert [row["written_bytes"] for row in listed["checkpoints"]] == [
        one.written_bytes for one in job.commits.values()
    ]
    assert all(0.9 * row["bytes"] < row["shared_bytes"] < row["bytes"] for row in listed["checkpoints"])
    manifests = sum(path.stat().st_size for path in Path(run).glob("*/manifest.json"))
    assert listed["stored_bytes"] == disk_bytes(run) - manifests
    text = dist_ckpt("list", run).out
    assert "WRITTEN" in text and "They take 3." in text
    for keep in (4, 1):
        before, planned = disk_bytes(run), dist_ckpt("prune", run, "--keep-last", keep, "--dry-run", "--json").json
        done = dist_ckpt("prune", run, "--keep-last", keep, "--json").json
        assert done["deleted"] == planned["deleted"] and done["bytes"] == before - disk_bytes(run)
    assert dist_ckpt("list", run, "--json").json["checkpoints"][0]["shared_bytes"] == 0


def test_the_deleted_event_counts_what_was_freed(run):
    events = []
    with Checkpointer(run, {"base": torch.rand(MIB)}, incremental=True, keep_last=1, on_event=events.append) as ckpt:
        ckpt.save(1)
        unshared = [path for path in files_of(run, 1) if path.suffix == ".json"]
        size = sum(path.stat().st_size for path in unshared)
        ckpt.save(2)
    assert [event.bytes for event in events if event.kind == "deleted"] == [size]


def test_the_option_is_a_bool(run):
    with pytest.raises(UsageError, match="True or False"):
        Checkpointer(run, {}, incremental="no")
