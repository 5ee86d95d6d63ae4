"""Every parallel layout resumes exactly, and restores bit-equal into every other."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from dist_ckpt import Checkpointer, StateMismatchError, UnsupportedStateError
from tests.state.jobs import mlp, restore, save
from tests.state.layouts import LAYOUTS, Job
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps
from tests.support.training import assert_same, seed_all


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a layout's run, its state at the save, and each rank's losses and end of the uninterrupted run."""

    def train(rank, layout, run):
        oracle = Job(layout)
        oracle.train(3)
        expected = oracle.train(3), oracle.snapshot()
        job = Job(layout)
        job.train(3)
        at_save = job.snapshot()
        with Checkpointer(run, job.state) as ckpt:
            ckpt.save_async(3)
            assert_same((job.train(3), job.snapshot()), expected)
        return at_save, expected

    @functools.cache
    def made(layout):
        run = tmp_path_factory.mktemp("layout")
        results = run_ranks(LAYOUTS[layout][0], train, layout, run)
        return run, results[0][0], [expected for _, expected in results]

    return made


@pytest.mark.xdist_group("layouts")  # on one worker, so that each layout is saved once
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_a_layout_resumes_exactly_and_takes_every_other(saved, layout):
    sources = {name: saved(name) for name in LAYOUTS}

    def resume(rank):
        job = Job(layout, seed=50)
        run, _, expected = sources[layout]
        assert restore(run, job.state, read_back=True).step == 3
        assert_same((job.train(3), job.snapshot()), expected[rank])
        for name, (run, at_save, _) in sources.items():
            job = Job(layout, seed=60)
            restore(run, job.state)
            assert_same(job.snapshot(), at_save, name)
            job.train(1)

    run_ranks(LAYOUTS[layout][0], resume)


MESHES = {3: [(3,), (1, 3), (3, 1)], 4: [(4,), (2, 2), (1, 4), (2, 1, 2)]}
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool, torch.complex64]


def random_tensors(count):
    draw, tensors = random.Random(0), {}
    for number in range(count):
        shape = [draw.choice([0, 1, 2, 3, 5, 8, 13, 67]) for _ in range(draw.randint(0, 3))]
        values = torch.randint(0, 120, shape, generator=torch.Generator().manual_seed(number))
        tensors[f"t{number}"] = values.to(draw.choice(DTYPES))
    return tensors


def randomly_placed(tensors, seed):
    draw, meshes = random.Random(seed), [init_device_mesh("cpu", shape) for shape in MESHES[dist.get_world_size()]]
    placed = {}
    for name, tensor in tensors.items():
        mesh = draw.choice(meshes)
        choices = [Replicate(), *map(Shard, range(tensor.dim())), *map(Shard, range(tensor.dim()))]
        placements = [draw.choice(choices) for _ in range(mesh.ndim)]
        is_plain = draw.random() < 0.1
        placed[name] = tensor.clone() if is_plain else distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    return placed


def test_any_shape_dtype_mesh_and_placement_reshards(run):
    tensors = random_tensors(150)

    def write(rank):
        save(run, randomly_placed(tensors, 1))

    def read(rank):
        for seed, low_memory in ((2, False), (3, True)):
            live = randomly_placed({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, seed)
            restore(run, live, low_memory=low_memory)
            pieces = [
                {name: one.to_local() if isinstance(one, DTensor) else one for name, one in side.items()}
                for side in (live, randomly_placed(tensors, seed))
            ]
            assert_same(*pieces)

    for writers, readers in ((4, 3), (3, 4)):
        run_ranks(writers, write)
        run_ranks(readers, read)


def test_what_cannot_be_restored_is_refused_at_the_first_save(run):
    def attempt(rank):
        seed_all(rank)
        mesh = init_device_mesh("cpu", (3,))
        cases = [
            ({"sum": DTensor.from_local(torch.ones(3), mesh, [Partial()])}, "sum is a DTensor with a pending"),
        ]
        for state, message in cases:
            with pytest.raises(UnsupportedStateError, match=message):
                save(run, state)
        with pytest.raises(StateMismatchError, match=r"stage/0.weight.* should be the same .* its own name"):
            save(run, {"stage": mlp()})  # stage-local names, or replicas that have diverged
        with pytest.raises(StateMismatchError, match="another shape"):
            save(run, {"stage": mlp(width=4 + rank)})

    run_ranks(3, attempt)
    assert committed_steps(run) == []


def test_stages_with_local_names_are_kept_apart_by_their_names_in_the_state(run):
    def stage(rank):
        seed_all(rank)
        first, second = mlp(), mlp()
        save(run, {f"stage{rank}": first})
        restore(run, {f"stage{rank}": second})
        assert_same(second.state_dict(), first.state_dict())

    run_ranks(3, stage)


def test_replicas_that_drift_apart_after_the_first_save_are_caught(run):
    def drift(rank):
        seed_all(0)
        model = mlp()
        with Checkpointer(run, {"model": model}) as ckpt:
            ckpt.save(1)
            model[1].bias.data += rank == 2
            with pytest.raises(StateMismatchError, match=r"model/1\.bias should be the same on ranks 0 and 2"):
                ckpt.save(2)

    run_ranks(3, drift)
    assert committed_steps(run) == [1]


def test_ddp_drifts_through_its_buckets_alone_and_the_remedy_holds():
    """No checkpoint is involved: a new wrapper sums in another order until it has rebuilt its buckets."""

    def gradients(rank, **options):
        seed_all(0)
        net = mlp(4, 33)
        wrapper = nn.parallel.DistributedDataParallel(net, **options)
        batch, found = torch.randn(5, 33, generator=torch.Generator().manual_seed(rank)), []
        for _ in range(3):
            net.zero_grad()
            wrapper(batch).square().sum().backward()
            found.append(torch.cat([parameter.grad.flatten() for parameter in net.parameters()]))
        return torch.equal(found[0], found[2]), bool(wrapper._get_ddp_logging_data().get("has_rebuilt_buckets"))

    def compare(rank):
        return gradients(rank), gradients(rank, find_unused_parameters=True)

    assert run_ranks(3, compare)[0] == ((False, True), (True, False))
