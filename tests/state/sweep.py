"""Resumes every optimizer of pytorch_optimizer and timm, with torch.save as the control.

    python -m tests.state.sweep [GLOB ...]

It fails if an optimizer that torch.save resumes exactly is not exact here. Where a save refuses a class that only
pickle could store, the sweep follows the error's advice, and registers that class.
"""

import contextlib
import enum
import fnmatch
import functools
import importlib
import importlib.machinery
import inspect
import io
import os
import pkgutil
import random
import re
import sys
import tempfile
import types
import warnings
from collections import defaultdict

import numpy as np
import torch
from torch import nn

from dist_ckpt import Checkpointer, UnsupportedStateError, register_type
from dist_ckpt.state import registry
from tests.support.training import bits, seed_all

STOPS, STEPS = (0, 3, 7), 12
EXACT, PICKLE_ONLY, BEYOND_CONTROL, CONTROL_FAILS, NOT_RUN, WRONG = (
    "exact",
    "exact after register_type",
    "exact, though torch.save is not",
    "not exact with torch.save either",
    "not run: cannot train this model",
    "WRONG, though torch.save is exact",
)


def optimizers():
    """For each name, a function from a model to its optimizer."""
    import pytorch_optimizer as package

    found = {
        name: functools.partial(_build, package.load_optimizer(name)) for name in package.get_supported_optimizers()
    }
    for name in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC"):
        found[name] = lambda model, name=name: getattr(package, name)(torch.optim.AdamW(model.parameters(), 0.01))
    for name in ("SAM", "LookSAM", "FriendlySAM"):
        found[name] = lambda model, name=name: getattr(package, name)(model.parameters(), torch.optim.AdamW, lr=0.01)
    found["WSAM"] = lambda model: package.WSAM(model, model.parameters(), torch.optim.AdamW, lr=0.01)
    found = {f"pytorch_optimizer.{name}": build for name, build in found.items()}
    timm = _timm_optimizers()
    for name in (*timm.list_optimizers(), "lookahead_adamw", "lookahead_sgd"):
        found[f"timm.{name}"] = functools.partial(timm.create_optimizer_v2, opt=name, lr=0.01)
    return found


def _timm_optimizers():
    """timm's models need torchvision, and its optimizers use them only for layer-wise decay."""
    package = sys.modules["timm"] = types.ModuleType("timm")
    package.__path__ = importlib.machinery.PathFinder.find_spec("timm").submodule_search_locations
    sys.modules["timm.models"] = types.SimpleNamespace(group_parameters=None)
    return importlib.import_module("timm.optim")


def _build(cls, model):
    names = list(inspect.signature(cls).parameters)
    needs = {"num_iterations": 100, "num_data": 100}
    options = {name: value for name, value in needs.items() if name in names}
    if names[0] == "model":
        return cls(model, **options)
    if names[0] == "optimizer":
        return cls(torch.optim.AdamW(model.parameters(), 0.01))
    if cls.__name__ == "SpectralSphere":
        return cls([parameter for parameter in model.parameters() if parameter.ndim == 2])
    if "muon" in cls.__name__.lower() or cls.__name__ == "AdaGO":
        groups = [
            {"params": [p for p in model.parameters() if (p.ndim > 1) == m], "use_muon": m} for m in (True, False)
        ]
        return cls(groups, **options)
    return cls(model.parameters(), **options)


def start(build, seed):
    seed_all(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4))
    optimizer = build(model)
    if callable(getattr(optimizer, "train", None)):
        optimizer.train()
    return {"model": model, "optimizer": optimizer}


def step(model, optimizer):
    batch = torch.randn(6, 8)
    needs_graph = any(word in type(optimizer).__name__.lower() for word in ("hessian", "sophia"))

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = (model(batch) - batch[:, :4]).square().mean()
        loss.backward(create_graph=needs_graph)
        return loss

    closure()
    optimizer.step(closure)
    model.zero_grad()
    return [bits(parameter) for parameter in model.parameters()]


@contextlib.contextmanager
def torch_save(folder, state):
    """What a script does by hand."""

    path = f"{folder}/state.pt"
    if os.path.exists(path):
        saved, streams = torch.load(path, weights_only=False)
        for name, one in state.items():
            one.load_state_dict(saved[name])
        for restore, stream in zip((torch.set_rng_state, np.random.set_state, random.setstate), streams, strict=True):
            restore(stream)

    def save(_):
        streams = torch.get_rng_state(), np.random.get_state(), random.getstate()
        torch.save(({name: one.state_dict() for name, one in state.items()}, streams), path)

    yield save


@contextlib.contextmanager
def checkpointer(folder, state):
    with Checkpointer(folder, state) as ckpt:
        ckpt.restore()
        yield ckpt.save


def outcome(build, saver, expected):
    """None if restarts change nothing; otherwise the error, or a text."""
    weights = []
    try:
        with tempfile.TemporaryDirectory() as folder:
            for seed, stop in enumerate((*STOPS, STEPS)):
                state = start(build, seed)
                with saver(folder, state) as save:
                    weights += [step(**state) for _ in range(len(weights), stop)]
                    save(stop)
    except Exception as error:
        return error
    return next((f"drifts from step {n}" for n in range(STEPS) if weights[n] != expected[n]), None)


def register(cls):
    def decode(attributes):
        vars(instance := cls.__new__(cls)).update(attributes)
        return instance

    return register_type(cls) if issubclass(cls, enum.Enum) else register_type(cls, encode=vars, decode=decode)


def judge(build):
    try:
        expected, again = ([step(**state) for state in [start(build, 0)] * STEPS] for _ in range(2))
    except Exception as error:
        return NOT_RUN, error
    if expected != again:
        return NOT_RUN, "two runs with one seed differ"
    control, ours = (outcome(build, saver, expected) for saver in (torch_save, checkpointer))
    registered = []
    while isinstance(ours, UnsupportedStateError) and (named := re.search(r"is a ([\w.]+), which.*pickle", str(ours))):
        registered.append(register(pkgutil.resolve_name(named[1])))
        ours = outcome(build, checkpointer, expected)
    for cls in registered:  # the next optimizer starts without them
        del registry.BY_NAME[registry.BY_TYPE.pop(cls).name]
    if ours is None and registered:
        return PICKLE_ONLY, ", ".join(cls.__name__ for cls in registered)
    if ours is None:
        return (EXACT, None) if control is None else (BEYOND_CONTROL, control)
    return (WRONG if control is None else CONTROL_FAILS), ours


def main(globs):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    verdicts = defaultdict(list)
    for name, build in optimizers().items():
        if any(fnmatch.fnmatch(name, glob) for glob in globs or ["*"]):
            with contextlib.redirect_stdout(io.StringIO()):
                verdict, reason = judge(build)
            verdicts[verdict].append(name)
            if verdict != EXACT:
                print(f"{name}: {verdict} ({str(reason)[:200]})", flush=True)
    for verdict, names in verdicts.items():
        print(f"{len(names):4} {verdict}")
    return 1 if WRONG in verdicts or not verdicts else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
