"""Resuming from the nodes: after a crash, with nodes lost or renumbered, and past damage."""

import shutil

import pytest
import torch

from dist_ckpt import Checkpointer
from tests.local.support import Cluster, NodeJob, flip
from tests.support.proxy import Proxy
from tests.support.runs import committed_steps
from tests.support.training import Trainer, assert_same

LARGE = 200_000  # elements: enough for the ranks to relay them to each other


def test_a_restart_fetches_no_tensor_from_the_location(tmp_path, s3_location, s3_endpoint):
    cluster = Cluster(tmp_path, s3_location)
    with Proxy(s3_endpoint) as proxy:
        cluster.train("abc", 6)
        assert cluster.train("abc", 8, storage_options=proxy.options)[0].step == 6
        assert cluster.restore("abc", storage_options=proxy.options) == ((8, "local"), "")  # it is in both
    assert [request for request in proxy.requests if request.startswith("GET") and "rank-" in request] == []
    assert committed_steps(s3_location) == [4, 8]


@pytest.mark.parametrize("layout", ["fsdp", "ddp"])
def test_training_goes_on_bit_for_bit_after_a_node_is_replaced(cluster, layout):
    def train(until, seed):
        def work(local_dir):
            trainer = Trainer(layout, seed)
            with Checkpointer(
                cluster.location, trainer.state, every_steps=4, local_dir=local_dir, local_every_steps=1
            ) as ckpt:
                restored = trainer.resume(ckpt, read_back=True)
                for step in trainer.steps(until):
                    ckpt.maybe_save(step)
            return restored and (restored.step, restored.tier), trainer.losses, trainer.snapshot()

        return work

    def uninterrupted(_):
        trainer = Trainer(layout)
        at_10 = trainer.train(10).snapshot()
        return {step: loss for step, loss in trainer.losses.items() if step > 7}, at_10

    cluster.run("abc", train(7, 0))
    cluster.lose("a")
    resumed, expected = cluster.run("cxb", train(10, 5)), cluster.run("abc", uninterrupted)
    for (start, *found), wanted in zip(resumed, expected, strict=True):
        assert start == (7, "local")
        assert_same(tuple(found), wanted)
    cluster.lose("x")
    for start, _, snapshot in cluster.run("bc", train(10, 6)):
        assert start == (10, "local")
        assert_same(snapshot, expected[0][1])


@pytest.mark.parametrize(
    ("before", "after"),
    [("abc", "bc"), ("abc", "ca"), ("abc", "xab"), ("aab", "b"), ("abbb", "xaa"), ("abcd", "dbx"), ("ab", "bbxy")],
)
def test_any_nodes_that_have_every_file_resume_the_last_local_commit(cluster, before, after):
    cluster.train(before, 6, size=LARGE)
    held = {node: cluster.files(node) for node in after}
    assert cluster.restore(after, size=LARGE) == ((6, "local"), "")
    assert {node: cluster.files(node) for node in after} == held  # a restore writes nothing


@pytest.mark.parametrize("low_memory", [True, False])
def test_both_ways_of_reading_reach_other_nodes(cluster, low_memory):
    def work(local_dir):
        with NodeJob(cluster.location, local_dir, size=LARGE) as job:
            return job.resume(low_memory=low_memory).step, job.state["weights"]

    cluster.train("abc", 3, size=LARGE)
    (first, weights), *others = cluster.run("xbc", work)
    assert first == 3 and all(torch.equal(weights, other) for _, other in others) and weights[-1] > LARGE


def test_too_many_lost_nodes_fall_back_loudly(cluster):
    cluster.train("abc", 6)
    restored, warnings = cluster.train("axy", 0)
    assert (restored.step, restored.tier) == (4, "location")
    assert [(event.step, event.tier) for event in restored.skipped] == [(6, "local"), (5, "local")]
    assert "files that rank 1 saved" in warnings and "this job resumes from" in warnings
    found, warnings = cluster.restore("xyz")
    assert found == (4, "location") and "hold no whole checkpoint" in warnings
    assert cluster.restore("abc")[0] == (6, "local")  # those jobs only read


def test_a_job_whose_only_commits_are_lost_starts_afresh_with_a_warning(cluster):
    cluster.train("ab", 2)
    assert cluster.train("ab", 3)[0].step == 2
    found, warnings = cluster.restore("xy")
    assert found is None and "starts afresh" in warnings


def test_a_damaged_file_is_taken_from_its_peer(cluster):
    cluster.train("abc", 6, size=LARGE)
    for name in ("rank-00000-000.safetensors", "rank-00002.json", "manifest.json"):
        flip(cluster.files("a", name, 6)[0])
    cluster.files("b", "rank-00000.json", 6)[0].unlink()  # so neither node has all of rank 0's files
    (shard,) = cluster.files("c", "rank-00002-000.safetensors", 6)
    shard.write_bytes(shard.read_bytes()[:5000])
    restored, warnings = cluster.train("abc", 0, size=LARGE)
    assert (restored.step, restored.tier, restored.skipped) == (6, "local", [])
    assert warnings.count("Its other copy is used") == 3


@pytest.mark.parametrize("name", ["rank-00001-000.safetensors", "rank-00001.json", "manifest.json"])
def test_damage_to_every_copy_falls_back_one_step(cluster, name):
    cluster.train("abc", 6, size=LARGE)
    for node in "abc":
        for path in cluster.files(node, name, 6):
            flip(path)
    restored, warnings = cluster.train("abc", 0, size=LARGE)
    assert (restored.step, restored.tier, [event.step for event in restored.skipped]) == (5, "local", [6])
    assert "step 6 skipped" in warnings


def test_a_file_that_cannot_be_read_is_taken_from_its_peer(cluster, disks):
    cluster.train("ab", 3)
    with disks.failing("fetch .*/nodes/a/.*safetensors"):
        found, warnings = cluster.restore("ab")
    assert found == (3, "local") and "Its other copy is used" in warnings
    with disks.down(cluster.folder / "a"):
        found, warnings = cluster.restore("ab")
    assert found == (3, "local") and "This node's local checkpoints are not used" in warnings


def test_the_nodes_stand_in_for_a_damaged_location(run, local_dir, tmp_path):
    with NodeJob(run, local_dir, every_steps=4) as job:
        job.train(4)
    flip(next((tmp_path / "run").glob("step-*/manifest.json")))
    with NodeJob(run, local_dir) as job:
        assert (job.resume().tier, job.step) == ("local", 4)
        job.save(5)
    assert committed_steps(run)[-1] == 5


def test_a_step_a_part_and_each_tier(run, local_dir, backup):
    options = {"every_steps": 4, "local_every_steps": 1, "backup_to": backup}
    with NodeJob(run, local_dir, **options) as job:
        job.train(5).take_step()
        job.maybe_save(6, metrics={"loss": 0.5})
    assert {(event.kind, event.tier) for event in job.events} == {
        *[("staged", "local"), ("committed_locally", "local"), ("staged", "location")],
        *[("committed", "location"), ("backed_up", "backup")],
    }
    with NodeJob(run, local_dir, **options) as job:
        assert job.restore(only="steps").metrics == {"loss": 0.5}
        assert [job.resume(step).tier for step in (5, 4)] == ["local", "location"]
        assert job.resume(source=run).tier == "local"
    with NodeJob(run + "2", local_dir) as other:
        assert (other.resume(source=run).tier, other.step) == ("source", 4)
    shutil.rmtree(run)
    with NodeJob(run, local_dir, **options) as last:
        assert (last.resume().tier, last.step) == ("backup", 4)
    restores = [event.tier for one in (job, other, last) for event in one.events if event.kind == "restored"]
    assert restores == ["local", "local", "location", "local", "source", "backup"]
