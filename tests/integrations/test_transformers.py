"""An attached Trainer in one process. The oracle is the uninterrupted run."""

import gc
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers", "5.27")

import datasets
import peft
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from dist_ckpt import (
    Best,
    Checkpointer,
    ElasticDataLoader,
    ElasticStream,
    StateMismatchError,
    StorageError,
    UnsupportedStateError,
    UsageError,
    open_run,
)
from dist_ckpt.integrations.transformers import attach
from tests.integrations.trainer_jobs import Items, Rows, arguments, build, digest, lora, model, row, train


@pytest.fixture(autouse=True)
def quick_collections():
    """Every `train()` collects garbage, which takes long with transformers imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def table(length=14):
    return datasets.Dataset.from_list([{"input_ids": row(i), "labels": row(i), "length": i} for i in range(length)])


class OwnSampler(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.WeightedRandomSampler(range(1, 15), 14, generator=torch.Generator())


class OwnElasticLoader(Trainer):
    def get_train_dataloader(self):
        return ElasticDataLoader(self.train_dataset, 4, micro_batch_size=2, collate_fn=self.data_collator)


def rows_of_lane(lane, lanes):
    return map(row, range(lane, 30, lanes))


BY_EPOCH = {"eval_strategy": "epoch", "logging_strategy": "epoch"}
BY_STEP = {"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True, "include_num_input_tokens_seen": "all"}
# Each has 4 steps in an epoch, and the last is short.
SETUPS = {
    "dataset": {"gradient_accumulation_steps": 2, **BY_STEP},
    "by-epoch": {"gradient_accumulation_steps": 2, "max_steps": 10, **BY_EPOCH},
    "lora": {
        "per_device_train_batch_size": 4,
        "make_model": lora,
        "data": table,
        "train_sampling_strategy": "group_by_length",
    },
    "iterable": {"gradient_accumulation_steps": 2, "data": lambda: Items(14), "max_steps": 10, **BY_EPOCH},
    "datasets-stream": {
        "per_device_train_batch_size": 4,
        "data": lambda: table().to_iterable_dataset(2).shuffle(seed=1, buffer_size=5),
        "max_steps": 10,
    },
    "own-sampler": {"gradient_accumulation_steps": 2, "kind": OwnSampler},
    "elastic-loader": {"data": lambda: ElasticDataLoader(Rows(14), 4, micro_batch_size=2, drop_last=False)},
    "own-elastic-loader": {"data": lambda: Rows(17), "kind": OwnElasticLoader},
    "elastic-stream": {
        "data": lambda: ElasticStream(rows_of_lane, 4, shuffle_buffer=8, pack_to=8, micro_batch_size=2),
        "max_steps": 10,
    },
    "plateau": {
        "per_device_train_batch_size": 4,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        "metric_for_best_model": "loss",
        **BY_EPOCH,
    },
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_run_that_crashes_after_every_step_is_the_uninterrupted_one(name, run):
    expected, batches = train(build(run, **SETUPS[name]), f"{run}-whole", every_steps=None)
    assert expected["step"] == SETUPS[name].get("max_steps", 12)
    for step in range(2, expected["step"] + 1) if name in ("dataset", "by-epoch") else (5, 7):
        outcome, seen = train(build(run, **SETUPS[name]), run, (step, "crash"))
        assert outcome is None and seen.items() <= batches.items()
    outcome, seen = train(build(run, **SETUPS[name]), run)
    assert outcome == expected and min(seen) == step
    assert train(build(run, **SETUPS[name]), run) == (expected, {})  # a finished run trains no more


def test_each_epoch_has_every_sample_once_in_a_new_order(run):
    _, seen = train(build(run, **SETUPS["elastic-loader"]), run, every_steps=None)
    epochs = [[index for step in range(first, first + 4) for index in seen[step]] for first in (1, 5, 9)]
    assert all(sorted(epoch) == list(range(14)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3


def test_with_the_same_order_of_data_attaching_changes_nothing(run):
    setup = {"data": lambda: table(16), "make_model": lambda: model(0), "train_sampling_strategy": "sequential"}
    plain = build(run, gradient_accumulation_steps=3, **setup)
    plain.train()
    outcome, _ = train(build(run, gradient_accumulation_steps=3, **setup), run, every_steps=None)
    assert outcome["weights"] == digest(plain.model)
    assert outcome["logs"][:-1] == plain.state.log_history[:-1]


@pytest.mark.parametrize("step", [3, 4])
def test_a_run_that_a_callback_pauses_goes_on(step, run):
    expected, _ = train(build(run, **SETUPS["by-epoch"]), f"{run}-whole", every_steps=None)
    assert train(build(run, **SETUPS["by-epoch"]), run, (step, "pause"), every_steps=None)[0]["step"] == step
    assert train(build(run, **SETUPS["by-epoch"]), run, every_steps=None)[0] == expected


def test_a_finished_run_goes_on_with_more_steps(run):
    setup = {"lr_scheduler_type": "constant", "make_model": lambda: model(0)}
    expected, batches = train(build(run, max_steps=9, **setup), f"{run}-whole", every_steps=None)
    train(build(run, max_steps=3, **setup), run, every_steps=None)
    outcome, seen = train(build(run, max_steps=9, **setup), run, every_steps=None)
    assert seen == {step: batches[step] for step in range(4, 10)} and outcome["weights"] == expected["weights"]


class Scored(Trainer):
    """Its best evaluation is at step 4, and step 6 only equals it."""

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_score"] = {4: 9, 6: 9}.get(self.state.global_step, 1)
        return output


def test_early_stopping_and_the_best_model_survive_restarts(s3_location, tmp_path):
    location = s3_location

    def job():
        return build(
            tmp_path / "job",
            kind=Scored,
            callbacks=lambda: [EarlyStoppingCallback(3)],
            load_best_model_at_end=True,
            metric_for_best_model="score",
            eval_strategy="steps",
            eval_steps=2,
            save_strategy="steps",
            save_steps=100,
            save_total_limit=1,
        )

    expected, _ = train(job(), tmp_path / "whole", every_steps=None)
    assert (expected["step"], expected["best"]) == (10, 4)
    train(job(), location, (9, "crash"))
    assert train(trainer := job(), location)[0] == expected
    saved = open_run(location)
    assert saved.steps == [4, 10] and trainer.state.best_model_checkpoint == saved["best"].location
    assert torch.equal(trainer.model.lm_head.weight, saved[4]["model/lm_head.weight"])
    assert train(job(), location) == (expected, {})


def test_a_best_checkpoint_that_is_gone_gives_way_to_the_next(run, caplog):
    setup = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 8}
    setup |= {"kind": Scored, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    train(build(run, **setup), run, (8, "crash"), every_steps=None)
    shutil.rmtree(open_run(run)[4].location)
    train(trainer := build(run, **setup), run, every_steps=None)
    assert torch.equal(trainer.model.lm_head.weight, open_run(run)[6]["model/lm_head.weight"])
    assert "of step 4, is gone. Step 6" in caplog.text


def test_a_random_collator_masks_packed_rows_alike_after_a_restart(run):
    def mask(rows):
        tokens = torch.tensor([one["input_ids"] for one in rows])
        return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) < 0.3, -100)}

    def job(collator):
        trainer = build(run, **{**SETUPS["elastic-stream"], "max_steps": 3})
        trainer.data_collator = collator or trainer.data_collator
        return trainer

    train(job(mask), run, (3, "crash"))
    assert train(job(mask), run)[0] == train(job(mask), f"{run}-whole")[0] != train(job(None), f"{run}-plain")[0]


def test_the_manual_s_examples_run(run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page, re.DOTALL)):
        names = {"model": model(), "dataset": Rows(14), "text": rows_of_lane, "tokenize": list, "run": f"{run}{number}"}
        exec(code.replace("pack_to=1024", "pack_to=8"), names | {"args": arguments(run, max_steps=2)})
        assert open_run(names["run"]).steps == [2]
    assert number == 1


def test_the_trainers_own_schedule_saves_in_the_background(run):
    events = []

    def on_event(event):
        events.append((event.kind, event.step, threading.current_thread() is threading.main_thread()))

    trainer = build(run, save_strategy="steps", save_steps=3, max_steps=7, enable_jit_checkpoint=True)
    train(trainer, run, every_steps=None, on_event=on_event)
    assert [one[1:] for one in events if one[0] == "committed"] == [(3, False), (6, False), (7, False)]
    assert not list(Path(trainer.args.output_dir).iterdir())
    events.clear()
    trainer.train(resume_from_checkpoint=True)
    assert events == [("restored", 7, True)]


def test_sft_trainer_resumes_with_its_own_metrics(run):
    trl = pytest.importorskip("trl")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = datasets.Dataset.from_dict({"text": [" ".join(f"w{n}" for n in row(i)[: 3 + i % 3]) for i in range(1, 15)]})

    def job():
        args = arguments(
            run, trl.SFTConfig, bf16=False, logging_steps=3, gradient_accumulation_steps=2, eval_strategy="epoch"
        )
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w63")
        config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        return trl.SFTTrainer(
            model(),
            args,
            train_dataset=texts,
            eval_dataset=texts.take(2),
            processing_class=tokenizer,
            peft_config=config,
        )

    expected, _ = train(job(), f"{run}-whole", every_steps=None)
    assert {"mean_token_accuracy", "num_tokens"} <= expected["logs"][0].keys()
    for step in (3, 5, 8):
        train(job(), run, (step, "crash"))
    assert train(job(), run)[0] == expected
    trainer = job()
    trainer.train_dataset, trainer.args.max_steps = SETUPS["elastic-stream"]["data"](), 2
    assert train(trainer, f"{run}-stream")[0]["logs"][-2]["eval_num_tokens"] == 2 * 4 * 8


def test_a_callback_with_a_state_dict_is_restored(run):
    class Total(TrainerCallback):
        total = 0

        def on_step_end(self, args, state, control, **kwargs):
            self.total += state.global_step

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    train(build(run, max_steps=4, callbacks=lambda: [Total()]), run, (3, "crash"))
    total = Total()
    train(build(run, max_steps=4, callbacks=lambda: [total]), run)
    assert total.total == 10


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"per_device_train_batch_size": 3}, "global batch of 2 .* per_device_train_batch_size could be: 1, 2"),
        ({}, {"seed": 7}, "seed was 42"),
        ({}, {"data": lambda: Items(14)}, "saved with a map-style dataset and now has an iterable"),
        ({"data": lambda: Items(14)}, {"data": lambda: Items(20)}, "now has other data"),
        ({"kind": OwnSampler}, {"kind": OwnSampler, "per_device_train_batch_size": 1}, "resumes only as it was saved"),
        (
            {"data": lambda: ElasticDataLoader(Rows(14), 4)},
            {"data": lambda: ElasticDataLoader(Rows(14), 2)},
            "Pass global_batch_size=4",
        ),
    ],
)
def test_a_change_that_would_give_other_batches_is_refused(before, after, message, run):
    train(build(run, max_steps=4, **before), run, (3, "crash"))
    with pytest.raises(StateMismatchError, match=message):
        train(build(run, max_steps=4, **after), run)
    assert open_run(run).steps == [1, 2]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("deepspeed", "ds_config.json", "DeepSpeed"),
        ("auto_find_batch_size", True, "auto_find_batch_size"),
        ("ignore_data_skip", True, "ignore_data_skip"),
        ("optim", "galore_adamw_layerwise", "backward pass"),
        ("sync_ref_model", True, "reference model"),
    ],
)
def test_attach_refuses_what_could_not_be_resumed(name, value, message, run):
    trainer = build(run)
    setattr(trainer.args, name, value)
    with pytest.raises(UnsupportedStateError, match=message):
        attach(trainer, run)
    assert not Path(run).exists()


def test_wrong_calls_are_refused(run):
    trainer = build(run, load_best_model_at_end=True, eval_strategy="epoch", save_strategy="epoch")
    for call, message in [
        (lambda: attach(trainer.model, run), "got a GPT2LMHeadModel"),
        (lambda: attach(trainer, run, every_step=1), "every_step"),
        (lambda: attach(trainer, run, start_over=True), "new location"),
        (lambda: attach(trainer, run, best=Best("eval_loss", "max")), "Leave out best="),
        (lambda: [attach(trainer, run), attach(trainer, run)], "attached already"),
        (lambda: trainer.train("out/checkpoint-5"), "leave out resume_from_checkpoint"),
        (lambda: trainer.train(trial={}), "trials"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_run_of_another_program_is_refused(run):
    with Checkpointer(run, {"model": model()}) as ckpt:
        ckpt.save(1)
    with pytest.raises(UsageError, match="No attached Trainer wrote this run"):
        train(build(run), run)


def test_a_subclass_with_its_own_loop_is_refused_before_it_trains(run):
    class OwnLoop(Trainer):
        def _inner_training_loop(self, **kwargs):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)
            raise AssertionError("it trained")

    with pytest.raises(UsageError, match="training loop of its own"):
        train(build(run, kind=OwnLoop), run)


@pytest.mark.parametrize("replacement", [None, lambda self, epoch: None])
def test_a_version_without_the_private_methods_is_refused_at_once(replacement, run, monkeypatch):
    trainer = build(run)
    monkeypatch.setattr(Trainer, "_run_epoch", replacement)
    with pytest.raises(UsageError, match=r"lacks _run_epoch.* tested with transformers 5\.\d+"):
        attach(trainer, run)


def test_the_nodes_hold_each_step_and_the_last_reaches_the_run(run, local_dir, disks):
    options = {"every_steps": None, "local_dir": local_dir, "local_every_steps": 1}
    expected, _ = train(build(run, **SETUPS["by-epoch"]), f"{run}-whole", every_steps=None)
    train(build(run, **SETUPS["by-epoch"]), run, (6, "crash"), **options)
    with disks.failing(f"write {run}/step-00000010"), pytest.raises(StorageError):
        train(build(run, **SETUPS["by-epoch"]), run, **options)
    assert train(build(run, **SETUPS["by-epoch"]), run, **options) == (expected, {})
    assert open_run(run).steps[-1] == 10
    assert train(build(run, **SETUPS["by-epoch"]), run, every_steps=None) == (expected, {})
