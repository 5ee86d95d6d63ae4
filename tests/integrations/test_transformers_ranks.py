"""An attached Trainer on several ranks, with real signals."""

import functools

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers", "5.27")

from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from dist_ckpt import ElasticDataLoader, ElasticStream, StateMismatchError, UsageError, open_run
from tests.integrations.trainer_jobs import Items, Rows, build, global_batches, lora, model, on_ranks, row, train
from tests.support.commands import dist_ckpt
from tests.support.ranks import Died


def job(location, setup, ending=None, every_steps=1):
    setup = dict(setup)
    version = setup.pop("fsdp_version", None)
    trainer = build(location, **setup)
    if version:  # Accelerate turns FSDP on only for accelerators, though it runs on gloo
        state = trainer.accelerator.state
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=version, auto_wrap_policy="transformer_based_wrap", sync_module_states=False
        )
        state.device = PartialState().device = torch.device("cpu")
        state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    result = train(trainer, location, ending, every_steps=every_steps)
    if dist.get_world_size() > 1:
        assert isinstance(
            trainer.model_wrapped, {1: FullyShardedDataParallel, 2: FSDPModule, None: DistributedDataParallel}[version]
        )
    return result


BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "load_best_model_at_end": True}
BASE = {"data": lambda: Rows(26), "gradient_accumulation_steps": 2, "max_steps": 7, "logging_steps": 3}
SETUPS = {
    "ddp": {**BASE, "ddp_find_unused_parameters": False, "make_model": lora, "eval_strategy": "epoch"},
    "ddp-reentrant": {
        **BASE,
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": True},
    },
    # The worst model is the "best", so that it is not the last.
    "fsdp": {**BASE, **BEST, "fsdp_version": 2, "greater_is_better": True},
    "fsdp1": {**BASE, "fsdp_version": 1},
    "fsdp-lora": {**BASE, "fsdp_version": 2, "make_model": lora},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp", "ddp-reentrant", "fsdp1", "fsdp-lora"])
def test_three_killed_ranks_resume_bit_for_bit(name, run):
    expected = on_ranks(3, job, f"{run}-whole", SETUPS[name], None, None)
    assert on_ranks(3, job, run, SETUPS[name], (6, "kill"), may_die=True) == [Died(-9)] * 3
    saved = open_run(run).steps[-1]
    resumed = on_ranks(3, job, run, SETUPS[name])
    assert saved in (4, 5) and min(resumed[0][1]) == saved + 1
    assert [outcome for outcome, _ in resumed] == [outcome for outcome, _ in expected]
    assert name != "fsdp" or expected[0][0]["best"] == 2


def test_sigterm_to_one_rank_and_its_workers_commits_and_exits_75(run):
    setup = {**BASE, "dataloader_num_workers": 1, "enable_jit_checkpoint": True}
    assert on_ranks(2, job, run, setup, (1, "term"), None, may_die=True) == [Died(75)] * 2
    assert open_run(run).steps in ([1], [2])
    assert on_ranks(2, job, run, setup)[0][0] == on_ranks(2, job, f"{run}-whole", BASE, None, None)[0][0]


def rows_of_lane(lane, lanes):
    return map(row, range(lane, 60, lanes))


STEADY = {**BASE, "make_model": functools.partial(model, 0), "gradient_accumulation_steps": 3}
RESIZED = {
    "dataset": STEADY,  # each epoch's last batch has two samples, for three ranks
    "iterable": {**STEADY, "data": lambda: Items(26)},
    "loader": {**STEADY, "data": lambda: ElasticDataLoader(Rows(26), 12, micro_batch_size=2)},
    "stream-fsdp": {
        **STEADY,
        "fsdp_version": 2,
        "data": lambda: ElasticStream(rows_of_lane, 12, pack_to=6, micro_batch_size=2),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dataset", "iterable", "loader", "stream-fsdp"])
def test_another_size_keeps_the_global_batches(name, run):
    setup = RESIZED[name]
    whole = on_ranks(2, job, f"{run}-whole", setup, None, None)
    on_ranks(2, job, run, setup, (5, "crash"))
    plan = dist_ckpt("resume", run, "--world-size", 3, "--dry-run", "--", __file__)
    assert plan.code == 0 and "warning" not in plan.out and "global batch of 12" in plan.out
    assert ("gradient_accumulation_steps will be 2" in plan.out) == (name in ("dataset", "iterable"))
    resumed = on_ranks(3, job, run, setup)
    expected, batches = global_batches(whole), global_batches(resumed)
    assert {step: set(batch) for step, batch in batches.items()} == {step: set(expected[step]) for step in (5, 6, 7)}
    assert batches[5] == expected[5] and len(batches[7]) == 12
    logs, expected_logs = resumed[0][0]["logs"], whole[0][0]["logs"]
    assert [log.get("learning_rate") for log in logs] == [log.get("learning_rate") for log in expected_logs]
    assert logs[1]["loss"] == pytest.approx(expected_logs[1]["loss"], rel=1e-2 if len(batches[6]) == 3 else 1e-5)


def test_a_size_that_cannot_keep_the_batch_is_refused_with_those_that_can(run):
    def refused():
        with pytest.raises(StateMismatchError) as error:
            job(run, BASE)
        return str(error.value)

    on_ranks(1, job, run, {**BASE, "gradient_accumulation_steps": 4}, (2, "crash"))
    plan = dist_ckpt("resume", run, "--world-size", 3, "--dry-run", "--", __file__)
    assert plan.code != 0 and "World sizes that would do: 1, 2, 4." in plan.err
    assert all("World sizes that would do: 1, 2, 4." in error for error in on_ranks(3, refused))
    assert open_run(run).steps == [1]


def test_an_iterable_dataset_that_differs_by_rank_is_refused(run):
    def refused():
        with pytest.raises(UsageError, match="different items on different ranks"):
            job(run, {**BASE, "data": lambda: Items(20 + dist.get_rank())})

    on_ranks(2, refused)


def test_resume_rolls_a_trainer_back(run, hand_over):
    expected, _ = train(build(run, **BASE), run)
    hand_over(run, step=4)
    outcome, seen = train(build(run, **BASE), run)
    assert outcome == expected and list(seen) == [5, 6, 7]
