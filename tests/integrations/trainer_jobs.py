"""A tiny language model under an attached Trainer, which can be killed and resumed on forked ranks."""

import dataclasses
import hashlib
import os
import random
import signal
import subprocess

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

from dist_ckpt.integrations.transformers import attach
from tests.support.accelerate import forget_accelerate
from tests.support.ranks import run_ranks

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built

TIMINGS = ("runtime", "per_second")


def model(dropout=0.1):
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = dropout
    return GPT2LMHeadModel(config)


def lora():
    return peft.get_peft_model(
        model(), peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    )


def row(index):
    """Its first token names it."""
    return [index, *((index * 7 + place * 3) % 64 for place in range(5))]


def sample(index):
    tokens = row(index)
    tokens[-1] = random.randrange(64)
    return {"input_ids": tokens, "labels": tokens, "unused": 0}


class Rows(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(index)


class Items(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        indices = list(range(self.length))[worker.id :: worker.num_workers] if worker else list(range(self.length))
        random.shuffle(indices)
        return map(sample, indices)


class Counts(TrainerCallback, ExportableState):
    """Counts its hooks, and draws a number in each."""

    def __init__(self):
        self.counts = {}

    def state(self):
        return {"args": {}, "attributes": {"counts": self.counts}}

    def on_train_begin(self, *args, **kwargs):
        self.counts = {"begin": torch.rand(()).item()}

    def _count(self, name):
        self.counts[name] = self.counts.get(name, 0) + 1 + torch.rand(()).item()

    def on_epoch_begin(self, *args, **kwargs):
        self._count("epoch_begin")

    def on_step_end(self, *args, **kwargs):
        self._count("step")

    def on_evaluate(self, *args, **kwargs):
        self._count("evaluate")

    def on_epoch_end(self, *args, **kwargs):
        self._count("epoch_end")


class Crash(Exception):
    pass


@dataclasses.dataclass
class Ending(TrainerCallback):
    """Ends the job after a step: with "crash", "kill", "term" or "pause"."""

    step: int
    how: str

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            if self.how == "crash":
                raise Crash
            if self.how == "pause":
                control.should_training_stop = True
            elif self.how == "kill":
                os.killpg(0, signal.SIGKILL)
            elif args.process_index == args.world_size - 1:  # from outside, to its whole group, as torchrun does
                subprocess.run(["sh", "-c", f"kill -TERM -{os.getpid()}"], start_new_session=True, check=True)


def arguments(folder, kind=TrainingArguments, **changes):
    forget_accelerate()
    transformers.set_seed(0)
    settings = {
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 3,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "logging_steps": 2,
        "save_strategy": "no",
    }
    if dist.is_initialized() and dist.get_world_size() > 1:
        settings["ddp_backend"] = "gloo"
    return kind(f"{folder}-output", **{**settings, **changes})


def build(folder, data=lambda: Rows(14), make_model=model, kind=Trainer, callbacks=tuple, **changes):
    args = arguments(folder, **changes)
    held_out = [{"input_ids": row(index), "labels": row(index)} for index in range(40, 46)]
    return kind(make_model(), args, train_dataset=data(), eval_dataset=held_out, callbacks=[Counts(), *callbacks()])


def digest(module):
    whole = (one.full_tensor() if isinstance(one, DTensor) else one for one in module.parameters())
    return hashlib.sha256(b"".join(one.numpy(force=True).tobytes() for one in whole)).hexdigest()


def train(trainer, location, ending=None, **options):
    """Returns all that a resumed job must share with an uninterrupted one, and the samples of this job's steps."""
    seen, training_step = {}, trainer.training_step

    def watched_step(model, inputs, *args, **kwargs):
        seen.setdefault(trainer.state.global_step + 1, []).extend(inputs["input_ids"][:, 0].tolist())
        return training_step(model, inputs, *args, **kwargs)

    trainer.training_step = watched_step
    if ending:
        trainer.add_callback(Ending(*ending))
    attach(trainer, location, **{"every_steps": 1, "timeout": 60, **options})
    try:
        output = trainer.train()
    except Crash:
        return None, seen
    logs = [{k: v for k, v in log.items() if not k.endswith(TIMINGS)} for log in trainer.state.log_history]
    if trainer.args.process_index:  # a resumed rank has the history of rank 0, and FSDP1 logs each rank's own norm
        logs = [{k: v for k, v in log.items() if k != "grad_norm"} for log in logs]
    counts = [one.counts for one in trainer.callback_handler.callbacks if isinstance(one, Counts)]
    outcome = {"weights": digest(trainer.model), "logs": logs, "counts": counts, "loss": output.training_loss}
    return {**outcome, "step": output.global_step, "best": trainer.state.best_global_step}, seen


def on_ranks(size, function, *args, may_die=False):
    def as_under_torchrun(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        return function(*args)

    return run_ranks(size, as_under_torchrun, may_die=may_die, timeout=120)


def global_batches(results):
    """The samples of each step, over all ranks."""
    return {step: sorted(one for _, seen in results for one in seen[step]) for step in results[0][1]}
