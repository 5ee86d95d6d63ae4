"""Strides and shared memory, byte streams, and the dtypes of exports."""

import io
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from dist_ckpt import CheckpointError
from tests.state.jobs import assert_resumes, restore, save
from tests.support.commands import dist_ckpt


class Holder:
    def __init__(self, state, change=lambda tensor: tensor):
        self.state, self.change = state, change

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = {name: self.change(tensor) for name, tensor in state.items()}


def views(whole):
    return {"head": whole[:2], "column": whole[:, 1], "bits": whole[3].view(torch.int16), "whole": whole}


def strided():
    return {
        "last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "pointwise": torch.randn(2, 3, 1, 1).to(memory_format=torch.channels_last),
        "transposed": torch.randn(3, 4).t(),
        "gapped": torch.randn(3, 8)[:, ::2],
        "expanded": torch.randn(3).expand(2, 3),
    }


FRESH = {
    "empty": lambda saved: {},
    "apart": lambda saved: {name: torch.zeros(one.shape, dtype=one.dtype) for name, one in saved.items()},
    "alike": lambda saved: {**views(torch.zeros(4, 3)), **strided()},
}


@pytest.mark.parametrize("fresh", FRESH)
@pytest.mark.parametrize("wrap", [lambda state: state, Holder])
def test_tensors_lie_as_they_did(tmp_path, wrap, fresh):
    saved = {**views(torch.randn(4, 3)), **strided()}
    save(tmp_path, {"it": wrap(saved)})
    before = dict(live := FRESH[fresh](saved))
    restore(tmp_path, {"it": (it := wrap(live))}, read_back=True)
    state = getattr(it, "state", it)
    for one in (saved, state):
        one["head"].add_(1)
        one["whole"].mul_(3)
    for name, tensor in saved.items():
        assert torch.equal(state[name], tensor)
        assert state[name].stride() == tensor.stride()
        assert wrap is Holder or name == "expanded" or state[name] is before.get(name, state[name])


def test_a_window_that_has_moved(tmp_path):
    ring = torch.arange(8.0)
    save(tmp_path, {"it": {"window": ring[5:], "ring": ring}})
    ring = torch.zeros(8)
    restore(tmp_path, {"it": (it := {"window": ring[:3], "ring": ring})}, read_back=True)
    it["window"].neg_()
    assert ring.tolist() == [0, 1, 2, 3, 4, -5, -6, -7]


def test_memory_that_is_shared_with_a_module(tmp_path):
    def build():
        model, flat = nn.Linear(2, 2), torch.randn(7)
        model.weight.data, model.bias.data = flat[1:5].view(2, 2), flat[5:]
        return {"model": model, "it": {"flat": flat, "row": model.weight.detach()[1]}}

    save(tmp_path, saved := build())
    del (state := build())["it"]["row"]
    restore(tmp_path, state, read_back=True)
    state["it"]["flat"].add_(1)
    assert torch.equal(state["model"].weight, saved["model"].weight + 1)
    assert torch.equal(state["it"]["row"], state["model"].weight[1])


def test_a_few_rows_do_not_bring_back_a_huge_storage(tmp_path):
    huge = torch.zeros(2**20)
    save(tmp_path, {"it": [huge[:2], huge[-2:], huge[:: 2**18]]})
    restore(tmp_path, {"it": (it := [])})
    assert [one.untyped_storage().nbytes() for one in it] == [8, 8, 16]


@pytest.mark.parametrize(
    ("make", "change"), [(strided, torch.Tensor.contiguous), (lambda: views(torch.ones(4, 3)), torch.clone)]
)
def test_read_back_checks_the_layout(tmp_path, make, change):
    save(tmp_path, {"it": Holder(make())})
    with pytest.raises(CheckpointError, match="strides or shared memory"):
        restore(tmp_path, {"it": Holder(make(), change)}, read_back=True)
    restore(tmp_path, {"it": Holder(make())}, read_back=True)


def test_read_back_lets_an_object_keep_its_own_layout(tmp_path):
    class Copier(Holder):
        def load_state_dict(self, state):
            for name, tensor in state.items():
                self.state[name].copy_(tensor)

    save(tmp_path, {"it": Copier(saved := strided())})
    restore(tmp_path, {"it": (it := Copier(FRESH["apart"](saved)))}, read_back=True)
    assert torch.equal(it.state["transposed"], saved["transposed"])


def fused_job(memory_format):
    model = nn.Conv2d(3, 4, 2).to(memory_format=memory_format)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=True)

    def step(number):
        optimizer.zero_grad()
        model(torch.randn(2, 3, 5, 5)).square().mean().backward()
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, step


def test_channels_last_moments_behind_a_wrapper(tmp_path):
    class App:
        def __init__(self, parts):
            self.parts = parts

        def state_dict(self):
            return {name: part.state_dict() for name, part in self.parts.items()}

        def load_state_dict(self, state):
            for name, part in self.parts.items():
                part.load_state_dict(state[name])

    def build():
        parts, step = fused_job(torch.channels_last)
        return {"app": App(parts)}, step

    assert_resumes(tmp_path / "run", build, stops=(3,))


def test_moments_follow_a_model_that_changes_its_format(tmp_path):
    state, step = fused_job(torch.channels_last)
    step(0)
    save(tmp_path, state)
    restore(tmp_path, state := fused_job(torch.contiguous_format)[0], read_back=True)
    assert state["optimizer"].state[state["model"].weight]["exp_avg"].is_contiguous()


def test_an_optimizers_own_matrices_keep_their_strides(tmp_path):
    saved, state = (fused_job(torch.contiguous_format)[0] for _ in range(2))
    saved["optimizer"].state[saved["model"].bias] = {"step": torch.ones(()), "basis": torch.randn(4, 4).t()}
    save(tmp_path, saved)
    restore(tmp_path, state)
    assert state["optimizer"].state[state["model"].bias]["basis"].stride() == (1, 4)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_restore_is_linear_in_views(tmp_path, dim):
    def calls(count):
        state, counted = {"rows": list(torch.zeros(count, 2).movedim(0, dim).contiguous().unbind(dim))}, []
        save(tmp_path / str(count), state)
        sys.setprofile(lambda *_: counted.append(None))
        try:
            restore(tmp_path / str(count), state)
        finally:
            sys.setprofile(None)
        return len(counted)

    assert calls(1000) < 10.5 * calls(100)


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_byte_stream_keeps_its_position(tmp_path, size):
    (stream := io.BytesIO(b"x" * size)).seek(3)
    save(tmp_path, {"it": {"stream": stream}})
    restore(tmp_path, {"it": (it := {})})
    assert (it["stream"].getvalue(), it["stream"].tell(), stream.tell()) == (b"x" * size, 3, 3)


def test_exports_have_every_dtype_of_safetensors(tmp_path):
    data = torch.arange(32, dtype=torch.uint8).view(2, 16) % 2
    tensors = {str(dtype): data.clone().view(dtype) for dtype in safetensors.torch._SIZE if dtype}
    save(tmp_path / "run", {"model": tensors})
    assert dist_ckpt("export", tmp_path / "run", tmp_path / "out").code == 0
    exported = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    for name, tensor in tensors.items():
        assert exported[name].dtype == tensor.dtype
        assert torch.equal(exported[name].view(torch.uint8), data)
