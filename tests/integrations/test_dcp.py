import collections
import io
import json
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dist_ckpt
from dist_ckpt import Checkpointer, PerRank, StorageReader, StorageWriter
from dist_ckpt.dcp import writer
from dist_ckpt.integrations.dcp import reader
from dist_ckpt.run import commit
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.verify import verify
from tests.integrations.commands import run_commands
from tests.integrations.examples import run_example
from tests.support.ranks import Died, run_ranks
from tests.support.runs import committed_steps, entries, flip_byte, folder_of, save_steps, tiny_state
from tests.support.training import Trainer, assert_same, snapshot, whole

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(location, state, **options):
    return dcp.save(state, storage_writer=StorageWriter(location, **options))


def load(location, state, **options):
    dcp.load(state, storage_reader=StorageReader(location, **options))
    return state


def loaded_value(location, **options):
    return load(location, tiny_state(), **options)["weights"].unique().item()


def failure(call, *args, **options):
    with pytest.raises(CheckpointException) as caught:
        call(*args, **options)
    return next(iter(caught.value.failures.values()))[0]


class App:
    """The Stateful of DCP's tutorial."""

    def __init__(self, trainer):
        self.trainer = trainer

    def state_dict(self):
        weights, moments = get_state_dict(self.trainer.model, self.trainer.optimizer)
        return {"model": weights, "optimizer": moments, "step": self.trainer.step}

    def load_state_dict(self, state):
        model, optimizer = self.trainer.model, self.trainer.optimizer
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.trainer.step = state["step"]


def grid_tensor(shape, placements, fill):
    mesh = init_device_mesh("cpu", shape)
    return distribute_tensor(torch.arange(35.0).view(7, 5) * fill, mesh, placements)


def test_a_training_state_reshards_and_the_commands_read_it(run, tmp_path):
    def first(rank):
        trainer = Trainer("fsdp").train(2)
        state = {"app": App(trainer), "grid": {"t": grid_tensor((2, 2), [Shard(0), Shard(1)], 1)}}
        pending = dcp.async_save(state, storage_writer=StorageWriter(run, step=2))
        pending.result()
        return snapshot(trainer.model, trainer.optimizer)

    def second(rank):
        results = []
        for room in (2**40, 0):  # with a host copy, and in two passes
            reader.spare_host_bytes = lambda room=room: room
            trainer = Trainer("fsdp", seed=5)
            state = load(run, {"app": App(trainer), "grid": {"t": grid_tensor((3, 1), [Shard(1), Replicate()], 0)}})
            assert trainer.step == 2
            assert_same(whole(state["grid"]["t"]), torch.arange(35.0).view(7, 5))
            results.append(snapshot(trainer.model, trainer.optimizer))
        return results

    saved = run_ranks(4, first)[0]
    for results in run_ranks(3, second):
        assert_same(results, [saved, saved])

    run_commands(run, tmp_path)
    assert_same(safetensors.torch.load_file(tmp_path / "safetensors/model.safetensors"), saved["weights"])


@pytest.mark.parametrize(("saved_layout", "size"), [("fsdp", 2), ("ddp", 4)])
def test_stock_dcp_loads_a_checkpointer_s_run_at_another_size(run, saved_layout, size):
    def first(rank):
        trainer = Trainer(saved_layout).train(2)
        with Checkpointer(run, trainer.state) as ckpt:
            ckpt.save(2)
        return trainer.snapshot()

    def second(rank):
        trainer = Trainer("fsdp", seed=5)
        model, optimizer = trainer.model, trainer.optimizer
        weights, moments = get_state_dict(model, optimizer)
        state = load(run, {"model": weights, "optimizer": moments, "scheduler": trainer.scheduler, "step": 0})
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return state["step"], trainer.snapshot()

    saved = run_ranks(3, first)[0]
    assert_same(run_ranks(size, second), [(2, saved)] * size)


def test_a_checkpointer_s_run_has_the_names_that_stock_dcp_would_give(run, tmp_path):
    def build(fill):
        torch.manual_seed(fill)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
        model[2].weight = model[0].weight
        return {"model": model, "values": {**awkward_state(fill), 3: {"names": ["a", "b"], "nothing": []}}}

    state = build(7)
    with Checkpointer(run, state) as ckpt:
        ckpt.save(5)
    stock = dcp.save({**state, "step": 5}, checkpoint_id=tmp_path / "stock")
    assert StorageReader(run).read_metadata().planner_data == stock.planner_data
    loaded, expected = build(0), build(0)
    dcp.load(expected, checkpoint_id=tmp_path / "stock")
    assert_same(load(run, loaded)["values"], expected["values"])
    assert_same(loaded["model"].state_dict(), state["model"].state_dict())


def test_stock_dcp_gives_each_rank_its_own_state_and_refuses_it_at_another_size(run, caplog):
    def first(rank):
        with Checkpointer(run, {"mine": PerRank({"seen": torch.tensor(rank)}), "loose": {"rank": rank}}) as ckpt:
            ckpt.save(1)
        return load(run, {"mine": {"seen": torch.tensor(-1)}, "loose": {"rank": -1}})

    assert run_ranks(3, first) == [{"mine": {"seen": rank}, "loose": {"rank": rank}} for rank in range(3)]
    assert "per-rank state of 3 ranks" in str(failure(load, run, {"mine": {"seen": torch.tensor(-1)}}))
    assert load(run, {"loose": {"rank": -1}}) == {"loose": {"rank": 0}}
    assert "differed between the saving ranks" in caplog.text


def test_a_checkpointer_writes_real_items_through_dcp(run):
    def job(rank):
        seen, write_data = [], writer.ShardWriter.write_data
        writer.ShardWriter.write_data = lambda self, plan, planner: seen.append(plan) or write_data(self, plan, planner)
        with Checkpointer(run, {"weights": sharded_state(1)["weights"]}) as ckpt:
            ckpt.save(1)
            ckpt.save_async(2)
        assert seen[0].storage_data is seen[1].storage_data  # the packing is cached
        ((key, data),) = [(item.index.fqn, item.tensor_data) for item in seen[0].items]
        return key, data.properties.dtype, data.size, data.chunk.offsets, data.chunk.sizes

    boxes = [((0, 0), (3, 5)), ((3, 0), (3, 5)), ((6, 0), (1, 5))]
    assert run_ranks(3, job) == [("weights", torch.float32, (7, 5), *box) for box in boxes]


def awkward_state(fill):
    return {
        "scalar": torch.tensor(fill),
        "empty": torch.zeros(0, 3),
        "strided": (torch.arange(12.0).view(3, 4) * fill).t(),
        "a/b%": {"$": torch.full((2,), fill, dtype=torch.bfloat16), "é": fill, "x.y": [fill, (fill, None)]},
        "list": [torch.full((1,), fill), fill, [torch.tensor([True, bool(fill)])], {"k": float("inf") * (fill - 0.5)}],
        "layer": {"weight": torch.full((2,), 1j * fill), "_extra_state": ("v", fill)},
        "hidden": (torch.arange(4) * fill, torch.zeros(0), collections.deque([fill], 3)),
        "blob": bytes([fill]) * 50_000,
    }


def test_values_of_every_shape_come_back_and_nothing_stored_is_a_pickle(run):
    save(run, awkward_state(7))
    assert_same(load(run, awkward_state(0)), awkward_state(7))
    folder = folder_of(run, 1)
    assert verify(Checkpoint(folder)) == []
    for path in Path(folder.url).iterdir():
        assert json.loads(path.read_bytes()) if path.suffix == ".json" else safetensors.torch.load_file(path)
        assert b"data.pkl" not in path.read_bytes()


def test_an_object_store(s3_location):
    for fill in (6, 7):
        save(s3_location, awkward_state(fill), keep_last=1)
    assert committed_steps(s3_location) == [2]
    assert_same(load(s3_location, awkward_state(0)), awkward_state(7))


def test_the_metadata_is_what_stock_dcp_would_give(run, tmp_path):
    stock = dcp.save(awkward_state(7), checkpoint_id=tmp_path / "stock")
    save(run, awkward_state(7))
    ours = StorageReader(run).read_metadata()
    assert ours.planner_data == stock.planner_data
    assert list(ours.state_dict_metadata) == list(stock.state_dict_metadata)
    del stock.state_dict_metadata["empty"].chunks[:]
    for one in stock.state_dict_metadata.values():
        if hasattr(getattr(one, "properties", None), "strides"):  # newer versions record them, but load without them
            one.properties.strides = None
    assert ours.state_dict_metadata == stock.state_dict_metadata


def test_planners_that_do_not_flatten(run):
    state = {"w": torch.ones(3), "nested": {1: torch.ones(2), "array": np.float32(2)}}
    dcp.save(state, storage_writer=StorageWriter(run), planner=dcp.DefaultSavePlanner(False, False))
    planner = dcp.DefaultLoadPlanner(False, False)
    dcp.load({"w": torch.zeros(3), "nested": None}, storage_reader=StorageReader(run), planner=planner)
    assert_same(planner.state_dict, state)


def test_a_bare_state_dict_is_a_model(run):
    model, other = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    model(torch.randn(4, 3))
    save(run, model.state_dict())
    with Checkpointer(run, {"model": other}) as ckpt:
        ckpt.restore(only="model")
    assert_same(other.state_dict(), model.state_dict())


def test_one_path_reused_and_one_path_for_each_step(run):
    reused = StorageWriter(run, keep_last=2)
    for value in (10, 20, 30):
        dcp.save(tiny_state(value), storage_writer=reused)
        dcp.save(tiny_state(value), storage_writer=StorageWriter("unused"), checkpoint_id=f"{run}-steps/step_{value}")
    assert committed_steps(run) == [2, 3]
    assert {entry.id.generation for entry in entries(run)} == {1}
    assert (loaded_value(run), loaded_value(run, step=2), loaded_value(folder_of(run, 2).url)) == (30, 20, 20)
    assert loaded_value(f"{run}-steps/step_20/") == 20
    dcp.save(tiny_state(40), storage_writer=pickle.loads(pickle.dumps(reused)))
    save(run, tiny_state(50), step=3)  # going back
    assert (loaded_value(run), loaded_value(run, step=3), loaded_value(run, step=4)) == (50, 50, 40)


def sharded_state(value):
    return {"weights": grid_tensor((dist.get_world_size(),), [Shard(0)], value), "note": value}


@pytest.mark.parametrize(("victim", "owner", "function"), [(2, writer, "write_receipt"), (0, commit, "publish")])
def test_a_kill_while_saving_leaves_the_earlier_checkpoint(run, victim, owner, function):
    def killed(rank):
        save(run, sharded_state(1), keep_last=1)
        state = sharded_state(2)
        if rank == victim:
            setattr(owner, function, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(RuntimeError):
            save(run, state, keep_last=1)

    assert run_ranks(3, killed, may_die=True)[victim] == Died(-signal.SIGKILL)
    assert [entry.committed for entry in entries(run)] == [True, False]
    state = load(run, {"weights": torch.zeros(7, 5), "note": 0})
    assert_same(state, {"weights": torch.arange(35.0).view(7, 5), "note": 1})
    save(run, state, keep_last=1)
    assert [(entry.id.step, entry.committed) for entry in entries(run)] == [(2, True)]


def test_faults_on_one_rank_stop_all_and_change_nothing(run):
    def work(rank):
        for value in (1, 2):
            save(run, sharded_state(value))
        assert isinstance(failure(save, run, sharded_state(3), step=rank), dist_ckpt.StepMismatchError)
        assert "same location" in str(failure(save, f"{run}{rank}", sharded_state(3)))
        assert "DTensor where DCP" in str(failure(save, run, {"hidden": (sharded_state(3)["weights"],)}))
        assert committed_steps(run) == [1, 2]

        state = sharded_state(9)
        before = whole(state)
        assert isinstance(failure(load, run, state, step=1 + rank % 2), dist_ckpt.StepMismatchError)
        assert failure(load, run if rank else f"{run}-absent", state)
        if rank == 0:
            flip_byte(folder_of(run, 2), "rank-00002-000.safetensors")  # which only rank 2 reads
        dist.barrier()
        for room in (2**40, 0):
            reader.spare_host_bytes = lambda room=room: room
            error = failure(load, run, state)
            assert isinstance(error, dist_ckpt.CorruptCheckpointError)
            assert "rank-00002-000.safetensors" in str(error)
        assert_same(whole(state), before)
        assert_same(whole(load(run, state, step=1)), whole(sharded_state(1)))

    run_ranks(3, work)


def test_a_damaged_manifest_is_skipped_loudly(run, caplog):
    for value in (1, 2):
        save(run, tiny_state(value))
    flip_byte(folder_of(run, 2), "manifest.json", 200)
    assert loaded_value(run) == 1
    assert "Skipped the damaged step 2" in caplog.text
    save(run, tiny_state(3))
    assert loaded_value(run) == 3


def test_a_save_that_is_overtaken_fails(run):
    class Overtaken(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            save(run, tiny_state(2))
            return plan

    error = failure(dcp.save, tiny_state(1), storage_writer=StorageWriter(run), planner=Overtaken())
    assert isinstance(error, dist_ckpt.FencedError)
    assert loaded_value(run) == 2


def test_refusals_say_why_and_lose_nothing(run, tmp_path):
    class Caching(dcp.DefaultSavePlanner):
        """DCP caches by class name."""

    save(run, tiny_state(1))
    assert "register_type" in str(failure(save, run, {"stream": io.StringIO("x")}))
    assert "meta device" in str(failure(save, run, {"w": torch.ones(1, device="meta")}))
    assert "one checkpoint" in str(failure(save, folder_of(run, 1).url, tiny_state()))
    for _ in range(2):
        planner = Caching(enable_plan_caching=True)
        assert "caching" in str(failure(dcp.save, tiny_state(), storage_writer=StorageWriter(run), planner=planner))
    with pytest.raises(dist_ckpt.UsageError, match="use_collectives"):
        dcp.save(tiny_state(), storage_writer=StorageWriter(run), use_collectives=False)
    assert (committed_steps(run), loaded_value(run)) == ([1], 1)

    save_steps(tmp_path / "native", [5])
    dcp.save(tiny_state(), checkpoint_id=tmp_path / "stock")
    for name, cause in (("native", "Checkpointer"), ("stock", "stock DCP")):
        assert cause in str(failure(save, tmp_path / name, tiny_state(), keep_last=1))
    with pytest.raises(dist_ckpt.UsageError, match="stock DCP"):
        StorageReader(tmp_path / "stock").read_metadata()
    for options in ({"step": -1}, {"step": "3"}, {"keep_last": 0}):
        with pytest.raises(dist_ckpt.UsageError, match=next(iter(options))):
            StorageWriter(run, **options)


def test_the_manual_examples(run, tmp_path):
    old_folder = tmp_path / "stock"

    def stock_job(rank):
        trainer = Trainer("fsdp").train(3)
        dcp.save(App(trainer).state_dict(), checkpoint_id=old_folder)
        return snapshot(trainer.model, trainer.optimizer)

    def moved_jobs(rank):
        results = []
        names = run_example("keep_last=2", {"state": tiny_state(4), "run": f"{run}-first"})
        run_example("def has_checkpoint", names).update(old_folder=old_folder)
        for seed in (5, 6):  # the second time, the old folder is not needed
            one, other = Trainer("fsdp", seed=seed), Trainer("fsdp", seed=seed)
            state = App(one).state_dict()
            run_example("if has_checkpoint", names | {"state": state, "run": f"{run}-classes"})
            App(one).load_state_dict(state)
            live = {"model": other.model, "optimizer": other.optimizer, "run": run}
            assert run_example("ckpt.save(step)", names | live)["step"] == one.step == 3
            results += [snapshot(trainer.model, trainer.optimizer) for trainer in (one, other)]
            names["old_folder"] = tmp_path / "deleted"
        return results

    saved = run_ranks(2, stock_job)[0]
    assert_same(run_ranks(3, moved_jobs)[0], [saved] * 4)
    assert committed_steps(f"{run}-first") == [1, 2]


@pytest.mark.slow
def test_saves_from_dcps_background_process_mix_with_direct_ones(run):
    def work(rank):
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        reused = StorageWriter(run, keep_last=3)
        for value in (1, 2, 3, 4):
            if value == 2:
                dcp.save(sharded_state(value), storage_writer=reused)
            else:
                mode = AsyncCheckpointerType.PROCESS
                dcp.async_save(sharded_state(value), storage_writer=reused, async_checkpointer_type=mode).result()
            assert_same(whole(load(run, sharded_state(0))), whole(sharded_state(value)))

    run_ranks(2, work, timeout=400)
    assert committed_steps(run) == [2, 3, 4]
