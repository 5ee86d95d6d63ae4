import pytest
import torch
from torch import nn, optim

from dist_ckpt import Checkpointer, PartialRestoreError, UsageError
from tests.state.jobs import assert_refused, global_rng, learn, look, mlp, restore, save
from tests.support.runs import committed_steps
from tests.support.training import assert_same


def trained(model):
    optimizer = optim.AdamW(model.parameters())
    model(torch.randn(model[0].in_features)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_weights_only_reads_only_the_weights(run):
    save(run, saved := trained(mlp(width=256)))
    state, events = trained(mlp(width=256)), []
    before = look(state["optimizer"].state_dict()), global_rng()
    with Checkpointer(run, state, on_event=events.append) as ckpt:
        ckpt.restore(only="model")
        assert_same(look(state["model"]), look(saved["model"]))
        assert_same((look(state["optimizer"].state_dict()), global_rng()), before)
        ckpt.restore()
    weights = sum(parameter.nbytes for parameter in state["model"].parameters())
    assert events[0].bytes == weights
    assert events[1].bytes > 3 * weights


def test_a_subset_needs_no_other_object_and_is_still_strict(run):
    save(run, trained(mlp()))
    assert_refused(run, {"model": mlp()}, "also has optimizer; see only=")
    assert restore(run, {"model": mlp()}, only=["model"]).extra == []
    assert_refused(run, {"model": mlp(1)}, "also has model/1.bias", only="model")
    assert_refused(run, {"model": mlp()}, "only= names modle", UsageError, only="modle")


@pytest.mark.parametrize(
    ("options", "is_restored"), [({}, 1), ({"rng": False}, 0), ({"only": "model", "rng": True}, 1)]
)
def test_the_global_rng_is_optional(run, options, is_restored):
    save(run, {"model": mlp()})
    at_save, state = global_rng(), {"model": mlp()}
    before = global_rng()
    restore(run, state, **options)
    assert_same(global_rng(), at_save if is_restored else before)


@pytest.mark.parametrize("low_memory", [False, True])
def test_casts_are_made_on_request_and_reported(run, low_memory):
    save(run, {"model": (saved := mlp(1))})
    restored = restore(run, {"model": (model := mlp(1).bfloat16())}, allow_cast=True, low_memory=low_memory)
    assert restored.cast == ["model/0.weight", "model/0.bias"]
    assert_same(look(model), look(saved.bfloat16()))


def test_missing_and_extra_names_are_tolerated_on_request_and_reported(run):
    save(run, saved := {**trained(mlp()), "old": {}})
    model = nn.Sequential(mlp(1)[0])
    model.add_module("head", nn.Linear(4, 4))
    state = {**trained(model), "new": {"kept": 1}}
    head = look([model.head, state["optimizer"].state[model.head.bias]])
    assert_refused(run, state, "also has", allow_missing=True)
    assert_refused(run, state, "lacks", allow_extra=True)
    restored = restore(run, state, allow_missing=True, allow_extra=True)
    assert {"model/head.weight", "optimizer/state/model/head.bias", "new"} <= set(restored.missing)
    assert {"model/1.weight", "optimizer/state/model/1.bias", "old"} <= set(restored.extra)
    assert_same(look(model[0]), look(saved["model"][0]))
    assert_same(look([model.head, state["optimizer"].state[model.head.bias]]), head)
    assert state["new"] == {"kept": 1}


def test_the_read_back_catches_a_tensor_that_changed_on_its_way(run):
    save(run, {"model": mlp()})
    model = mlp()

    def disturb(module, keys):
        module[1].bias.data[2] += 1

    model.register_load_state_dict_post_hook(disturb)
    restore(run, {"model": model})
    with pytest.raises(PartialRestoreError, match=r"model/1.bias does not hold the stored bits"):
        restore(run, {"model": model}, read_back=True)


def test_a_run_starts_from_another_runs_weights(run, tmp_path):
    save(tmp_path / "base", base := trained(mlp()), 900)

    def fine_tune(until):
        model = mlp()
        state = {"model": model, "optimizer": optim.SGD(model.parameters(), 0.1)}
        with Checkpointer(run, state) as ckpt:
            if ckpt.restore() is None:
                assert ckpt.restore(source=tmp_path / "base", only="model").step == 900
            at_start = look(model)
            learn(model, state["optimizer"])
            ckpt.save(until)
        return at_start, look(model)

    at_start, at_end = fine_tune(1)
    assert_same(at_start, look(base["model"]))
    assert_same(fine_tune(2)[0], at_end)
    assert (committed_steps(run), committed_steps(tmp_path / "base")) == ([1, 2], [900])


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_saving_changes_nothing(run, call):
    state = trained(mlp())
    state["model"][0].eval()

    def observe():
        tensors = [
            *state["model"].parameters(),
            *(t for one in state["optimizer"].state.values() for t in one.values()),
        ]
        marks = [
            (id(one), one.data_ptr(), one._version, one.untyped_storage().resizable(), one.grad) for one in tensors
        ]
        return look([state, marks, global_rng(), [module.training for module in state["model"].modules()]])

    before = observe()
    with Checkpointer(run, state) as ckpt:
        getattr(ckpt, call)(1)
    assert_same(observe(), before)
