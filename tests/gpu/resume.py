"""A job that restores continues bit for bit like one that never saved."""

import functools
import inspect
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)

from dist_ckpt import Checkpointer, Preempted

TIMEOUT = 20
WIDTH = 32


def assert_equal(actual, expected):
    """Bits, dtypes and devices."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Job:
    """Training with dropout, shards of uneven size, and loose tensors on the device and on the host."""

    def __init__(self, device, seed, wrap, **adam):
        torch.manual_seed(seed + dist.get_rank())
        self.device = device
        self.model = wrap(nn.Sequential(nn.Linear(WIDTH, 257), nn.Dropout(0.25), nn.Linear(257, WIDTH)).to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **adam)
        side = 4100 if device.type == "cuda" else 10  # on a GPU, larger than one file of a checkpoint
        self.extras = {"transposed": torch.randn(side, side, device=device).T, "host": torch.randn(3)}
        self.state = {"model": self.model, "optimizer": self.optimizer, "extras": self.extras}

    def train(self, steps):
        """Returns the losses. It does not wait for the device, so a save that follows finds work in flight."""
        losses = []
        for _ in range(steps):
            loss = self.model(torch.randn(8, WIDTH, device=self.device)).float().square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.extras["transposed"] += 1
            self.extras["last_loss"] = loss.detach()  # a new job lacks it, so a restore must choose its device
            losses.append(loss.detach())
        return losses

    def finish(self):
        """All that must be equal in two jobs: the loose tensors now, and what three more steps lead to."""
        extras = {name: tensor.clone() for name, tensor in self.extras.items()}
        losses = self.train(3)
        parameters = list(self.model.parameters())
        tensors = parameters + [value for one in parameters for _, value in sorted(self.optimizer.state[one].items())]
        shards = [one.to_local() if hasattr(one, "to_local") else one for one in tensors]
        return extras, losses, [shard.detach().clone() for shard in shards]


def sharded(device, **options):
    # init_device_mesh would put NCCL in place of a default group on gloo.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    return lambda model: fully_shard(model, mesh=mesh, **options)


def assert_resumes(run, device, wrap, **adam):
    job = Job(device, 0, wrap, **adam)
    job.train(2)
    expected = job.finish()
    for method, low_memory in (("save_async", False), ("save", True)):
        job = Job(device, 0, wrap, **adam)
        with Checkpointer(f"{run}/{method}", job.state, timeout=TIMEOUT) as ckpt:
            for step in (1, 2):  # the second save reuses the first one's buffers
                job.train(1)
                getattr(ckpt, method)(step)
            assert_equal(job.finish(), expected)
        job = Job(device, 50, wrap, **adam)
        with Checkpointer(f"{run}/{method}", job.state, timeout=TIMEOUT) as ckpt:
            for _ in ("into a new job", "back over its later steps"):
                assert ckpt.restore(low_memory=low_memory, read_back=True).step == 2
                assert_equal(job.finish(), expected)


def fsdp(run, device):
    assert_resumes(run, device, sharded(device), fused=True)


def fsdp_bf16(run, device):
    wrap = sharded(device, mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=False)
    assert_resumes(run, device, wrap, fused=True)


def fsdp_offload(run, device):
    assert_resumes(run, device, sharded(device, offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda")))


def fsdp1(run, device, **options):
    for original in (False, True):
        wrap = functools.partial(FullyShardedDataParallel, device_id=device, use_orig_params=original, **options)
        assert_resumes(f"{run}/{original}", device, wrap)


def fsdp1_offload(run, device):
    fsdp1(run, device, cpu_offload=CPUOffload(offload_params=True))


def ddp(run, device):
    assert_resumes(run, device, nn.parallel.DistributedDataParallel, fused=True)


def preemption(run, device):
    """SIGTERM to one rank, just after a background save began, stops both ranks at a step that is committed."""
    job = Job(device, 0, sharded(device), fused=True)
    try:
        with Checkpointer(run, job.state, every_steps=3, timeout=TIMEOUT) as ckpt:
            for step in range(1, 20):
                job.train(1)
                ckpt.maybe_save(step)
                if (step, dist.get_rank()) == (4, 1):
                    os.kill(os.getpid(), signal.SIGTERM)
    except Preempted as stop:
        assert stop.step == step > 4
    else:
        raise AssertionError("The job ignored the signal.")
    expected = job.finish()
    job = Job(device, 50, sharded(device), fused=True)
    with Checkpointer(run, job.state, timeout=TIMEOUT) as ckpt:
        assert ckpt.restore().step == step
    assert_equal(job.finish(), expected)


def step_counters(run, device):
    """The saved `fused` option wins, so Adam's counters must go where the saved kind of kernel reads them."""
    for fused in (False, True):
        job = Job(device, 0, lambda model: model, fused=fused)
        job.train(1)
        with Checkpointer(f"{run}/{fused}", job.state) as ckpt:
            ckpt.save(1)
        expected = job.finish()
        job = Job(device, 50, lambda model: model, fused=not fused)
        with Checkpointer(f"{run}/{fused}", job.state) as ckpt:
            ckpt.restore()
        assert_equal(job.finish(), expected)


def other_device(run, device):
    """A checkpoint of shards on the device restores into a whole model on the host, and the other way round."""

    def values(job):
        state = job.optimizer.state
        tensors = [one for weight in job.model.parameters() for one in (weight, state[weight]["exp_avg_sq"])]
        assert {one.device.type for one in tensors} == {job.device.type}
        # torch cannot gather the shards of a GPU over gloo.
        shards = [one.to_local() if job is not host else one.chunk(2)[dist.get_rank()] for one in tensors]
        return [shard.detach().cpu() for shard in shards]

    first, last = (Job(device, seed, sharded(device)) for seed in (0, 50))
    host = Job(torch.device("cpu"), 9, lambda model: model)
    first.train(2)
    for step, job in enumerate((first, host, last), 1):
        with Checkpointer(run, {"model": job.model, "optimizer": job.optimizer}, timeout=TIMEOUT) as ckpt:
            ckpt.restore()
            ckpt.save(step)
        assert_equal(values(job), values(first))


def optimizers(run, device):
    """Each of torch's optimizers, with each kind of kernel. They keep their scalars on different devices."""
    options = ["foreach", "fused", *(["capturable"] if device.type == "cuda" else [])]
    kinds = [kind for kind in map(vars(torch.optim).get, torch.optim.__all__) if isinstance(kind, type)]
    for kind in (kind for kind in kinds if kind.__name__ not in ("Optimizer", "SparseAdam", "LBFGS")):
        for chosen in [{}, *({name: True} for name in options if name in inspect.signature(kind).parameters)]:
            if kind is torch.optim.Adagrad and "fused" in chosen:  # only newer versions of torch have it for CUDA
                continue
            location, build = f"{run}/{kind.__name__}{list(chosen)}", functools.partial(kind, lr=0.01, **chosen)
            assert_equal(*(_train_to_step_four(location, device, seed, build) for seed in (0, 1)))


def _train_to_step_four(run, device, seed, build_optimizer):
    """The first job saves step 2, and the next resumes from it."""
    torch.manual_seed(seed)
    model = nn.Linear(8, 8, bias=False).to(device)
    optimizer = build_optimizer(model.parameters())
    with Checkpointer(run, {"model": model, "optimizer": optimizer}) as ckpt:
        for step in range(3 if ckpt.restore() else 1, 5):
            model(torch.randn(4, 8, device=device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                ckpt.save_async(step)
    return model.weight, optimizer.state[model.weight]


def rnn_dropout(run, device):
    """cuDNN's dropout state cannot be saved. A job that has it reseeded at every step still resumes exactly."""
    model, batch = nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(device), torch.ones(4, 2, 8, device=device)

    def step():
        if device.type == "cuda":
            torch.cuda.set_rng_state(torch.cuda.get_rng_state())
        return model(batch)[0].detach()

    with Checkpointer(run, {"model": model}) as ckpt:
        step()
        ckpt.save(1)
        expected = [step(), step()]
        assert not torch.equal(*expected), "Every step drew the same mask."
        ckpt.restore()
        assert_equal([step(), step()], expected)
