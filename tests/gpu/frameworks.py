"""The integrations resume bit for bit in the precisions that frameworks offer on a GPU. Each imports its framework."""

import os

import torch
from torch import nn

from dist_ckpt import Checkpointer, ElasticDataLoader

from .resume import assert_equal

DATA = torch.linspace(-1, 1, 48 * 4).view(48, 4).sin()


def _prepare(device):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="check")
    torch.use_deterministic_algorithms(True)
    return device.type == "cuda"


def _network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 4))


def trainer(run, device):
    is_gpu = _prepare(device)
    from tests.integrations import trainer_jobs as jobs

    setups = [{}, {"bf16": True, "make_model": jobs.lora}] + [{"fp16": True}] * is_gpu
    for number, setup in enumerate(setups):
        setup = {"use_cpu": not is_gpu, "gradient_accumulation_steps": 2, "dataloader_num_workers": number % 2, **setup}
        expected, _ = jobs.train(jobs.build(run, **setup), f"{run}/whole-{number}", every_steps=None)
        jobs.train(jobs.build(run, **setup), f"{run}/{number}", (6, "crash"))
        outcome, batches = jobs.train(jobs.build(run, **setup), f"{run}/{number}")
        assert min(batches) == 6
        assert repr(outcome) == repr(expected), f"{setup}:\n{outcome}\n{expected}"  # an overflow logs a NaN


def accelerate(run, device):
    is_gpu = _prepare(device)
    from accelerate import Accelerator, FullyShardedDataParallelPlugin, GradScalerKwargs

    from dist_ckpt.integrations.accelerate import state_of
    from tests.support.accelerate import forget_accelerate

    def job(location, until, seed, precision, is_sharded):
        forget_accelerate()
        accelerator = Accelerator(
            cpu=not is_gpu,
            mixed_precision=precision,
            fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2) if is_sharded else None,
            kwargs_handlers=[GradScalerKwargs(growth_interval=2)],
        )
        model, loader, losses = _network(seed), ElasticDataLoader(DATA, 4), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.register_for_checkpointing(loader)
        with Checkpointer(location, state_of(accelerator)) as ckpt:
            restored = ckpt.restore()
            for _, batch in zip(range(restored.step if restored else 0, until), loader, strict=False):
                losses.append(model(batch.to(device)).square().mean())
                accelerator.backward(losses[-1])
                optimizer.step()
                optimizer.zero_grad()
            ckpt.save(until)
        return losses[-5:], accelerator.scaler.state_dict() if accelerator.scaler else {}

    for number, setup in enumerate([("bf16", False)] + [("fp16", False), ("bf16", True)] * is_gpu):
        expected = job(f"{run}/whole-{number}", 10, 0, *setup)
        job(f"{run}/{number}", 5, 0, *setup)
        assert_equal(job(f"{run}/{number}", 10, 1, *setup), expected)


def lightning(run, device):
    is_gpu = _prepare(device)
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from dist_ckpt.integrations.lightning import ElasticCheckpoint

    class Model(pl.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net, self.losses = _network(seed), []

        def configure_optimizers(self):
            return torch.optim.AdamW(self.trainer.model.parameters(), 0.05)

        def train_dataloader(self):
            return ElasticDataLoader(DATA, 12, num_workers=1, pin_memory=is_gpu)

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.losses.append(loss.item())
            return loss

    def fit(location, until, seed, strategy, precision):
        pl.Trainer(
            accelerator=device.type,
            devices=1,
            strategy=strategy,
            precision=precision,
            plugins=[TorchElasticEnvironment()],
            callbacks=[ElasticCheckpoint(location, every_steps=2)],
            max_steps=until,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model := Model(seed))
        return model.losses

    for number, setup in enumerate([("auto", "bf16-mixed")] + [("ddp", "16-mixed"), ("fsdp", "16-mixed")] * is_gpu):
        expected = fit(f"{run}/whole-{number}", 10, 0, *setup)
        assert fit(f"{run}/{number}", 5, 0, *setup) + fit(f"{run}/{number}", 10, 1, *setup) == expected, setup
