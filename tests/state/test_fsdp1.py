"""FSDP1 and ShardedTensor. What a job holds is read through torch's own gathering, never through the library."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed._shard import shard_parameter, sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from dist_ckpt import Checkpointer, StateMismatchError, UnsupportedStateError
from tests.state.jobs import mlp, restore, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 11), nn.Linear(11, 7)
        self.register_buffer("scale", torch.randint(1, 8, (7,)) / 8)

    def forward(self, x):
        return x + self.scale * nn.functional.dropout(self.down(self.up(x).tanh()), 0.2, self.training)


class Net(nn.Module):
    """Its shards begin and end inside rows. It has tied, frozen, channels-last and one-element parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(7, 7), nn.Linear(7, 7)
        self.last.weight = self.first.weight
        self.conv = nn.Conv2d(7, 7, 3, padding=1).to(memory_format=torch.channels_last)
        self.blocks = nn.Sequential(Block(), Block().requires_grad_(False))
        self.gate = nn.PReLU()

    def forward(self, x):
        x = self.conv(self.first(x).view(1, 2, 3, 7).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(6, 7)
        return self.last(self.gate(self.blocks(x)))


def fsdp1(net, **options):
    options = {"auto_wrap_policy": ModuleWrapPolicy([Block, nn.PReLU]), **options}
    return FSDP(net, device_id=CPU, **options)


def checkpointed(net, **options):
    model = fsdp1(net, **options)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model


def hybrid(net, **options):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return fsdp1(net, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD, **options)


def fsdp2(net):
    return fully_shard(net.to(memory_format=torch.contiguous_format), mesh=init_device_mesh("cpu", (2,)))


def partly_frozen(net, **options):
    net.first.bias.requires_grad_(False)
    return fsdp1(net, auto_wrap_policy=None, **options)


HALF = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)
WRAPPINGS = {
    "full shard": fsdp1,
    "grad and op": lambda net, **options: fsdp1(net, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, **options),
    "no shard": lambda net, **options: fsdp1(net, sharding_strategy=ShardingStrategy.NO_SHARD, **options),
    "mixed precision": lambda net, **options: fsdp1(net, mixed_precision=HALF, **options),
    "checkpointed": checkpointed,
}


class Job:
    def __init__(self, wrap=lambda net: net, seed=0, optimizer=optim.AdamW, **options):
        seed_all(seed)
        self.model = wrap(Net(), **options)
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        seed_all(seed + 1 + dist.get_rank())

    def train(self, steps):
        for _ in range(steps):
            self.model(torch.randn(6, 7)).float().square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def evaluate(self):
        with torch.no_grad():
            self.model(torch.ones(6, 7))

    def own(self):
        """This rank's parameters and moments, as they lie."""
        return [(p.detach().clone(), snapshot_of(self.optimizer.state.get(p, {}))) for p in self.model.parameters()]

    def whole(self):
        if not isinstance(self.model, FSDP):
            found = snapshot(self.model, self.optimizer)
            return dict(found["weights"]), {name: own for name, own in found["moments"].items() if own}
        weights = dict(self.model.state_dict())
        if not self.model._use_orig_params:
            moments = FSDP.optim_state_dict(self.model, self.optimizer)["state"]
            return weights, {name: own for name, own in moments.items() if own}
        # On the CPU, torch would gather both moments into one buffer.
        moments = {}
        for name, parameter in self.model.named_parameters():
            name, parts = name.replace("_fsdp_wrapped_module.", ""), [None] * dist.get_world_size()
            dist.all_gather_object(parts, self.optimizer.state.get(parameter))
            if parts := [part for part in parts if part]:
                joined = {key: torch.cat([part[key] for part in parts]) for key in ("exp_avg", "exp_avg_sq")}
                moments[name] = {"step": parts[0]["step"]} | {k: v.view_as(weights[name]) for k, v in joined.items()}
        return weights, moments


def snapshot_of(state):
    return {name: value.clone() for name, value in state.items()}


def assert_resumes(run, wrap, **options):
    oracle = Job(wrap, **options).train(2)
    expected = oracle.train(2).own()
    first = Job(wrap, **options).train(2)
    with Checkpointer(run, first.state) as ckpt:
        ckpt.save_async(2)
        assert_same(first.train(2).own(), expected, "after saving")
    job = Job(wrap, seed=5, **options)
    with Checkpointer(run, job.state) as ckpt:
        for low_memory in (False, True):  # the second is a rollback
            restored = ckpt.restore(read_back=True, low_memory=low_memory)
            assert restored.borrowed == {}
            assert_same(job.train(2).own(), expected, f"{run} restored")
            job.evaluate()  # leaves gathered parameters behind, which the rollback must not use


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.slow
def test_fsdp1_resumes_exactly(run, use_orig_params):
    def work(rank):
        for name, wrap in WRAPPINGS.items():
            assert_resumes(f"{run}/{name}", wrap, use_orig_params=use_orig_params)
        if use_orig_params:
            assert_resumes(f"{run}/frozen", partly_frozen, optimizer=optim.Adagrad, use_orig_params=True)

    run_ranks(3, work)


class Normed(optim.SGD):
    """Like LAMB, it keeps a number that describes the whole of whatever tensor it is given."""

    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            state = self.state[parameter]
            state["norm"] = 0.5 * state.get("norm", 1) + parameter.grad.norm()
            state["ends"] = state.get("ends", 0) + parameter.grad[[0, -1, 0, -1, 0]]
            parameter.data -= 0.01 * parameter.grad / state["norm"] * (1 + state["ends"].sum())


def test_state_that_describes_a_rank_s_run_resumes_at_the_same_size_only(run):
    def work(rank):
        for use_orig_params in (False, True):
            options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "use_orig_params": use_orig_params}
            assert_resumes(f"{run}/{use_orig_params}", fsdp1, optimizer=Normed, **options)

    def resized(rank):
        job = Job(fsdp1, optimizer=Normed)
        with pytest.raises(StateMismatchError, match="cannot be split anew"):
            restore(f"{run}/False", job.state)
        assert restore(f"{run}/False", job.state, only="model").step == 2

    run_ranks(3, work)
    run_ranks(2, resized)


class WithZeros(optim.AdamW):
    """Not one of torch's own, and with state that is all zeros on some ranks."""

    def step(self):
        super().step()
        for parameter, state in self.state.items():
            state["seen"] = torch.full_like(parameter, dist.get_rank())


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_group_added_in_the_run_comes_back_flat(run, use_orig_params):
    def start(seed):
        job = Job(fsdp1, seed, use_orig_params=use_orig_params)
        late = list(job.model.blocks[0].parameters())
        early = [parameter for parameter in job.model.parameters() if not any(parameter is one for one in late)]
        job.optimizer = job.state["optimizer"] = WithZeros(early)
        return job, late

    def work(rank):
        job, late = start(0)
        job.train(1).model.zero_grad()
        job.optimizer.add_param_group({"params": late, "lr": 0.02})
        save(run, job.train(1).state)
        expected = job.train(2).own()
        job, _ = start(1)
        restore(run, job.state, read_back=True)
        assert_same(job.train(2).own(), expected)

    run_ranks(3, work)


def contiguous(net, **options):
    """torch's own gathering of moments, which is the oracle here, mixes up channels-last parameters."""
    return fsdp1(net.to(memory_format=torch.contiguous_format), **options)


@pytest.mark.slow
def test_fsdp1_restores_into_other_layouts_and_back(run):
    def saving(rank):
        saved = {}
        for use_orig_params in (False, True):
            job = Job(contiguous, use_orig_params=use_orig_params).train(2)
            save(f"{run}/{use_orig_params}", job.state)
            saved[f"{run}/{use_orig_params}"] = job.whole()
        return saved

    def passing_on(rank, saved):
        layouts = [fsdp2, contiguous, lambda net: net, lambda net: contiguous(net, use_orig_params=True), fsdp2]
        for source, expected in saved.items():
            for number, wrap in enumerate(layouts):
                job = Job(wrap, seed=7)
                assert restore(source, job.state, read_back=True).borrowed == {}
                assert_same(job.whole(), expected, f"layout {number}")
                save(source := f"{source}-{number}", job.state)

    run_ranks(2, passing_on, run_ranks(3, saving)[0])


def test_hybrid_shards_and_channels_last_weights_are_those_of_the_plain_model(run):
    def work(rank):
        assert_resumes(f"{run}/resumed", hybrid, use_orig_params=True)
        job, plain = Job(hybrid).train(1), Job(seed=3)
        save(run, job.state)
        restore(run, plain.state)
        with FSDP.summon_full_params(job.model):
            assert_same(plain.model.conv.weight.data, job.model.conv.weight.data)

    run_ranks(4, work)


def test_what_fsdp1_cannot_take_is_refused_with_a_way_out(run):
    def work(rank):
        seed_all(0)
        plain = mlp()
        optimizer = optim.Adam(plain.parameters())
        for model in (plain, plain[0]):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        save(run, {"model": plain, "optimizer": optimizer})

        def state(**options):
            model = FSDP(nn.Sequential(*mlp()), device_id=CPU, **options)
            return {"model": model, "optimizer": optim.Adam(model.parameters())}

        with pytest.raises(StateMismatchError, match=r"different numbers of steps.*use_orig_params=True"):
            restore(run, state())
        restore(run, live := state(use_orig_params=True), read_back=True)
        for model in (live["model"], state()["model"]):
            with pytest.raises(UnsupportedStateError, match="Put that wrapper in the state"):
                save(run, {"model": model.module})
        with FSDP.summon_full_params(model), pytest.raises(UnsupportedStateError, match="summon_full_params"):
            restore(run, {"model": model}, only="model")

    run_ranks(3, work)


def test_a_parameter_without_moments_gets_zeros_in_a_flat_parameter(run):
    def work(rank):
        seed_all(0)
        plain, model = mlp(3), FSDP(mlp(3), device_id=CPU)
        saved, live = optim.Adam(plain.parameters()), optim.Adam(model.parameters())
        for module, optimizer in ((plain[::2], saved), (model, live)):
            module(torch.ones(4)).sum().backward()
            optimizer.step()
        save(run, {"model": plain, "optimizer": saved})
        restore(run, {"model": model, "optimizer": live})
        moments = [saved.state[p].get("exp_avg", torch.zeros_like(p)).flatten() for p in plain.parameters()]
        assert_same(live.state[next(model.parameters())]["exp_avg"], torch.cat(moments).chunk(2)[rank])

    run_ranks(2, work)


class App:
    def __init__(self, job):
        self.job = job

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.job.model, self.job.optimizer), strict=True))

    def load_state_dict(self, state):
        job = self.job
        set_state_dict(job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def test_sharded_state_dicts_behind_a_wrapper_restore_at_another_size(run):
    def saving(rank):
        job = Job(contiguous).train(2)
        save(run, {"app": App(job)})
        return job.whole()

    def loading(rank, expected):
        job = Job(contiguous, seed=4)
        restore(run, {"app": App(job)})
        assert_same(job.whole(), expected)

    run_ranks(2, loading, run_ranks(3, saving)[0])


def chunked(dim):
    return ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in range(dist.get_world_size())])


def sharded_state(seed, dim):
    seed_all(seed)
    layer = nn.Linear(5, 7)
    expected = layer.weight.detach().clone()
    shard_parameter(layer, "weight", chunked(dim))
    table = sharded_tensor.zeros(chunked(dim), 7, 5)
    table.local_shards()[0].tensor.copy_(layer.weight.local_shards()[0].tensor.detach())
    return {"layer": layer, "tables": {"table": table}, "bare": table.clone(), "held": Holder(table.clone())}, expected


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


def test_sharded_tensors_are_resharded(run):
    def saving(rank):
        state, expected = sharded_state(0, dim=0)
        save(run, state)
        twice = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:0/cpu", "rank:1/cpu"]), 6, 2)
        with pytest.raises(UnsupportedStateError, match="2 shards on one rank"):
            save(f"{run}-twice", {"tables": {"twice": twice}})
        return expected

    def loading(rank, expected):
        state, _ = sharded_state(1, dim=1)
        restore(run, state, read_back=True)
        for tensor in (state["layer"].weight, state["tables"]["table"], state["bare"], state["held"].tensor):
            assert_same(tensor.local_shards()[0].tensor.data, expected.chunk(2, 1)[rank])

    expected = run_ranks(3, saving)[0]
    run_ranks(2, loading, expected)
    restore(run, {"layer": (plain := nn.Linear(5, 7))}, only="layer")
    assert_same(plain.weight.data, expected)
