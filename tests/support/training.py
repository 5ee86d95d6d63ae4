"""A small training job with dropout and a schedule, whose shapes split unevenly over 2, 3 and 4 ranks."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from dist_ckpt import ElasticDataLoader


class Samples(torch.utils.data.Dataset):
    """Each sample is (its index, features with random augmentation)."""

    def __init__(self, length=60):
        self.features = torch.randn(length, 7, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return index, self.features[index] + 0.01 * (torch.randn(7) + random.random() + np.random.rand())


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Trainer:
    """`layout` is "plain", "ddp" or "fsdp". A resumed job gets another `seed`, so nothing matches by luck."""

    def __init__(self, layout="plain", seed=0, **loader_options):
        seed_all(seed)
        # The last layer has 2 rows, so with 3 ranks or more some shards are empty.
        model = nn.Sequential(nn.Linear(7, 13), nn.Dropout(0.2), nn.Tanh(), nn.Linear(13, 2))
        if layout == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        elif layout == "ddp":
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        seed_all(seed + 1 + (dist.get_rank() if dist.is_initialized() else 0))
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.7)
        self.loader = ElasticDataLoader(Samples(), 12, **loader_options)
        self.state = {"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler, "data": self.loader}
        self.step = 0
        self.losses, self.batches = {}, {}  # by step

    def steps(self, until):
        """Train up to step `until`, yielding each step's number."""
        while self.step < until:
            for indices, features in self.loader:
                loss = (self.model(features) - features[:, :2]).square().mean() * (
                    1 + random.random() * np.random.rand()
                )
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
                self.step += 1
                self.losses[self.step], self.batches[self.step] = loss.item(), indices.tolist()
                yield self.step
                if self.step == until:
                    return

    def train(self, until):
        for _ in self.steps(until):
            pass
        return self

    def resume(self, ckpt, *args, **options):
        restored = ckpt.restore(*args, **options)
        self.step = restored.step if restored else 0
        return restored

    def snapshot(self):
        """Whole tensors, the same at any world size. Collective under FSDP."""
        return snapshot(getattr(self.model, "module", self.model), self.optimizer) | {
            "scheduler": self.scheduler.state_dict()
        }


def whole(value):
    """A deep copy with every DTensor gathered."""
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    if isinstance(value, dict):
        return {key: whole(child) for key, child in value.items()}
    return [whole(child) for child in value] if isinstance(value, list | tuple) else value


def snapshot(model, optimizer):
    weights = whole(model.state_dict())
    moments = {name: whole(optimizer.state.get(parameter, {})) for name, parameter in model.named_parameters()}
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return {"weights": weights, "moments": moments, "groups": whole(groups)}


def bits(tensor):
    flat = (
        tensor.detach()
        .resolve_conj()
        .view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size(), tensor.dtype))
    )
    return flat.contiguous().numpy().tobytes()


def assert_same(actual, expected, path="state"):
    """Equal in type, structure and every bit."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert bits(actual) == bits(expected), f"{path}: {actual} != {expected}"
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    else:
        assert actual == expected, f"{path}: {actual!r} != {expected!r}"
