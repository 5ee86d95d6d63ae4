"""One-process jobs for the tests of state. Their oracle is the run that never saved."""

import copy
import itertools
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from dist_ckpt import Checkpointer, StateMismatchError
from tests.support.training import assert_same, seed_all, whole

_numbers = itertools.count()


def mlp(layers=2, width=4, **options):
    return nn.Sequential(*(nn.Linear(width, width, **options) for _ in range(layers)))


def learn(model, *optimizers, dtype=torch.float32):
    """One step on a random batch."""
    batch = torch.randn(6, 4, dtype=dtype)

    def closure():
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = (model(batch) - batch.flip(1)).square().mean()
        loss.backward()
        return loss

    return [float(optimizer.step(closure).detach()) for optimizer in optimizers]


def look(value):
    """A copy of what an object shows, made without the library."""
    if isinstance(value, torch.optim.Optimizer):
        groups = [
            {**group, "params": [(p, value.state.get(p)) for p in group["params"]]} for group in value.param_groups
        ]
        return look(groups)
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, torch.Tensor):
        return whole(value.data.to_dense() if value.is_sparse else value.data)
    if hasattr(value, "state_dict"):
        return look(dict(value.state_dict()))
    if isinstance(value, dict):
        return {key: look(child) for key, child in value.items()}
    if isinstance(value, list | tuple | deque):
        return [look(child) for child in value]
    return value.tolist() if isinstance(value, np.ndarray) else copy.deepcopy(value)


def global_rng():
    return [torch.get_rng_state(), random.getstate(), look(np.random.get_state())]


def save(location, state, step=1, **options):
    with Checkpointer(location, state, start_over=True, **options) as ckpt:
        return ckpt.save(step)


def restore(location, state, *, config=None, **options):
    with Checkpointer(location, state, config=config) as ckpt:
        return ckpt.restore(**options)


def assert_refused(location, state, match, error=StateMismatchError, **options):
    """The restore raises, and changes nothing."""
    before = look(state), global_rng()
    with pytest.raises(error, match=match):
        restore(location, state, **options)
    assert_same((look(state), global_rng()), before)


def assert_resumes(location, build, stops=(0, 3), until=6, final=look):
    """`build()` returns a state and a function that takes one step, given its number.

    For each stop: a job saves and carries on; a second restores and saves again at once; a third restores that and
    carries on, then rolls back and does it once more. Each gets another seed, and all must end like the oracle.
    """

    def start(seed):
        seed_all(seed)
        return build()

    def finish(state, step, first):
        return look([step(number) for number in range(first, until)]), global_rng(), final(state)

    outputs, *end = finish(*start(0), 0)
    for stop in stops:
        run, expected = f"{location}-{next(_numbers)}", (outputs[stop:], *end)
        state, step = start(0)
        for number in range(stop):
            step(number)
        save(run, state, stop)
        assert_same(finish(state, step, stop), expected, "after saving")
        with Checkpointer(run, start(1)[0]) as ckpt:
            ckpt.save(ckpt.restore(read_back=True).step)
        state, step = start(2)
        with Checkpointer(run, state) as ckpt:
            for name, low_memory in (("after restoring", False), ("after rolling back", True)):
                assert ckpt.restore(low_memory=low_memory).step == stop
                assert_same(finish(state, step, stop), expected, f"{name} step {stop}")
