"""Objects behind a wrapper get what bare ones get."""

import logging

import pytest
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from dist_ckpt import Checkpointer, PerRank, StateMismatchError
from dist_ckpt.transfer import digests
from tests.state.jobs import assert_refused, assert_resumes, learn, look, mlp, restore, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all, snapshot

FLAT = dcp.StateDictOptions(flatten_optimizer_state_dict=True)


class AppState:
    """The recipe of DCP's tutorial."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return dict(zip(("model", "optimizer"), dcp.get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        dcp.set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


class Parts:
    """This and the next are built as torchtitan's containers are."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {name: one for part in self.parts for name, one in dcp.get_model_state_dict(part).items()}

    def load_state_dict(self, state):
        for part in self.parts:
            dcp.set_model_state_dict(part, dict(state), options=dcp.StateDictOptions(strict=False))


class Optimizers(optim.Optimizer):
    def __init__(self, parts, optimizers):
        super().__init__([parameter for part in parts for parameter in part.parameters()], {})
        self.parts, self.optimizers = parts, optimizers

    def state_dict(self):
        pairs = zip(self.parts, self.optimizers, strict=True)
        return {k: v for pair in pairs for k, v in dcp.get_optimizer_state_dict(*pair, options=FLAT).items()}

    def load_state_dict(self, state):
        for pair in zip(self.parts, self.optimizers, strict=True):
            dcp.set_optimizer_state_dict(*pair, state, options=FLAT)


class Forwarding:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def in_closure(model, optimizer):
    class Script:
        def state_dict(self):
            return [model.state_dict(), optimizer.state_dict()]

        def load_state_dict(self, state):
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])

    return {"app": Script()}


WRAPS = {
    "app state": lambda model, optimizer: {"app": AppState(model, optimizer)},
    "containers": lambda model, optimizer: {"model": Parts([model]), "optimizer": Optimizers([model], [optimizer])},
    "model only": lambda model, optimizer: {"model": Forwarding(model), "optimizer": optimizer},
    "optimizer only": lambda model, optimizer: {"model": model, "optimizer": Forwarding(Forwarding(optimizer))},
    "closure": in_closure,
}
each_wrap = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)


def job(wrap, model, kind=optim.Adam):
    optimizer = kind(model.parameters(), 0.01)
    return wrap(model, optimizer), optimizer


@each_wrap
def test_a_wrapper_resumes(run, wrap):
    def build():
        state, optimizer = job(wrap, model := mlp())
        return state, lambda _: (learn(model, optimizer), snapshot(model, optimizer))

    assert_resumes(run, build, [3], final=lambda _: None)


@each_wrap
def test_another_class_of_optimizer_is_refused_before_anything_changes(run, wrap):
    state, optimizer = job(wrap, model := mlp())
    learn(model, optimizer)
    save(run, state)
    state, optimizer = job(wrap, model := mlp(), optim.RMSprop)
    before = snapshot(model, optimizer)
    with pytest.raises(StateMismatchError, match="Adam in the checkpoint and RMSprop here"):
        restore(run, state)
    assert_same(snapshot(model, optimizer), before)


def test_a_refused_restore_leaves_no_made_up_step(run):
    save(run, job(WRAPS["app state"], mlp())[0])
    state, optimizer = job(WRAPS["app state"], mlp())
    with pytest.raises(StateMismatchError, match="lacks more"):
        restore(run, {**state, "more": {}})
    assert not optimizer.state


def test_making_a_checkpointer_takes_no_step(run):
    state, optimizer = job(WRAPS["containers"], mlp())
    assert (restore(run, state), optimizer.state) == (None, {})


def test_another_class_of_scheduler_is_refused(run):
    save(run, {"schedule": Forwarding(optim.lr_scheduler.LinearLR(optim.SGD(mlp().parameters())))})
    state = {"schedule": Forwarding(optim.lr_scheduler.ConstantLR(optim.SGD(mlp().parameters())))}
    assert_refused(run, state, "LinearLR in the checkpoint and ConstantLR here")


class Renamed(Forwarding):
    inner = property(lambda self: self.other, lambda self, inner: setattr(self, "other", inner))


def test_an_attribute_may_be_renamed(run):
    save(run, {"optimizer": Forwarding(optim.Adam(mlp().parameters(), 0.3))})
    assert_refused(run, {"optimizer": Renamed(optim.RMSprop(mlp().parameters()))}, "RMSprop here")
    restore(run, {"optimizer": Renamed(optimizer := optim.Adam(mlp().parameters()))})
    assert optimizer.param_groups[0]["lr"] == 0.3


def test_an_optimizer_that_is_referred_to_but_not_saved_may_change(run):
    def build(kind):
        wrapper = Renamed(model := mlp())
        wrapper.optimizer = kind(model.parameters())
        return {"model": wrapper}

    save(run, saved := build(optim.Adam))
    restore(run, state := build(optim.RMSprop))
    assert_same(look(state), look(saved))


def wide():
    seed_all(0)
    return nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 4))


def test_replicas_are_checked_and_hashed_whole_only_once(run, monkeypatch):
    hashed, whole = [], digests._whole
    monkeypatch.setattr(digests, "_whole", lambda local, label: hashed.append(local.numel()) or whole(local, label))

    def work(rank):
        for name, wrap in WRAPS.items():
            state, optimizer = job(wrap, model := DistributedDataParallel(wide()))
            learn(model, optimizer)
            with Checkpointer(f"{run}-{name}", state) as ckpt:
                ckpt.save(1)
                assert hashed.count(4096) == 6, name
                hashed.clear()
                learn(model, optimizer)
                ckpt.save(2)
                assert not hashed, name
                for tensor in (
                    weight := model.module[0].weight.data,
                    optimizer.state[model.module[0].weight]["exp_avg"],
                ):
                    before = tensor.clone()
                    tensor += rank
                    with pytest.raises(StateMismatchError, match="should be the same on ranks 0 and 1"):
                        ckpt.save(3)
                    tensor.copy_(before)
            weight += rank
            save(f"{run}-{name}", {key: PerRank(one) for key, one in state.items()})
            hashed.clear()

    run_ranks(2, work)


def test_models_that_may_differ_on_purpose_are_saved_per_rank_with_one_warning(run, caplog, monkeypatch):
    hashed, whole = [], digests._whole
    monkeypatch.setattr(digests, "_whole", lambda local, label: hashed.append(label) or whole(local, label))

    def work(rank):
        model = wide()
        with Checkpointer(run, {"model": Forwarding(model)}) as ckpt:
            ckpt.save(1)
            hashed.clear()
            ckpt.save(2)
            assert not hashed
            model[1].bias.data += rank
            for step in (3, 4):
                model[step - 3].weight.data[0, 0] += rank  # which no sample covers
                ckpt.save(step)
                restore(run, {"model": Forwarding(other := wide())})
                assert_same(look(other), look(model))
        return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]

    (warning,), none = run_ranks(2, work)
    assert "model/1.bias" in warning and not none


def test_a_few_rows_of_an_embedding_that_differ_are_not_missed(run):
    def work(rank):
        seed_all(0)
        table = nn.Embedding(2048, 4)
        with Checkpointer(run, {"table": Forwarding(table)}) as ckpt:
            ckpt.save(1)
            table.weight.data[0] += rank
            ckpt.save(2)
        restore(run, {"table": Forwarding(other := nn.Embedding(2048, 4))})
        assert_same(look(other), look(table))

    run_ranks(2, work)


def test_pipeline_stages_under_ddp_may_share_names(run):
    def work(rank):
        group, _ = dist.new_subgroups(1)
        seed_all(rank)
        save(run, saved := {"stage": Forwarding(DistributedDataParallel(mlp(), process_group=group))})
        restore(run, state := {"stage": Forwarding(DistributedDataParallel(mlp(), process_group=group))})
        assert_same(look(state), look(saved))

    run_ranks(2, work)


@pytest.mark.filterwarnings("ignore:.*differed between the saving ranks")
def test_pipeline_stages_in_containers_can_be_joined(run):
    def stage(names):
        model = nn.ModuleDict({name: mlp(1) for name in names})
        return model, *job(WRAPS["containers"], model)

    def work(rank):
        seed_all(rank)
        model, state, optimizer = stage("ab"[rank])
        learn(model["ab"[rank]], optimizer)
        save(run, state)
        return snapshot(model, optimizer)

    first, second = run_ranks(2, work)
    model, state, optimizer = stage("ab")
    restore(run, state)
    for part in ("weights", "moments"):
        assert_same(snapshot(model, optimizer)[part], first[part] | second[part])


@pytest.mark.parametrize("name", ["app state", "containers"])
def test_a_wrapper_is_resharded(run, name):
    def work(rank, is_saving):
        model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        state, optimizer = job(WRAPS[name], model)
        (learn(model, optimizer), save(run, state)) if is_saving else restore(run, state)
        return snapshot(model, optimizer)

    saved = run_ranks(2, work, True)[0]
    assert_same(run_ranks(3, work, False)[0], saved)
