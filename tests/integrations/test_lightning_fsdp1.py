import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.distributed.fsdp import FullyShardedDataParallel

from dist_ckpt import ElasticDataLoader
from dist_ckpt.integrations.lightning import ElasticCheckpoint
from tests.state.jobs import restore
from tests.support.ranks import run_ranks
from tests.support.training import Samples, assert_same, seed_all

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class OnTheCpu(FSDPStrategy):
    """Lightning admits FSDPStrategy itself on GPUs only, and names the device by its index."""

    def _setup_model(self, model):
        return super()._setup_model(FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 11), nn.Dropout(0.2), nn.Linear(11, 2))
        self.scale = nn.Parameter(torch.ones(2))
        self.losses = []

    def configure_optimizers(self):
        return torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)

    def train_dataloader(self):
        return ElasticDataLoader(Samples(48), 12)

    def training_step(self, batch):
        loss = (self.scale * self.net(batch[1]) - batch[1][:, :2]).square().mean()
        self.losses.append(loss.item())
        return loss

    def on_save_checkpoint(self, checkpoint):
        assert checkpoint["state_dict"]["net.0.weight"].shape == (11, 7)


def fit(run, strategy, steps, seed=0, callbacks=()):
    seed_all(seed)
    model = Model()
    seed_all(seed + 1 + dist.get_rank())
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        callbacks=[ElasticCheckpoint(run), *callbacks],
        max_steps=steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model)
    return trainer


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_fit_under_fsdp_strategy_resumes(run, use_orig_params):
    def work(rank):
        def strategy():
            return OnTheCpu(auto_wrap_policy={nn.Linear}, use_orig_params=use_orig_params)

        oracle = fit(f"{run}-oracle", strategy(), 7)
        parts = fit(run, strategy(), 3), fit(run, strategy(), 7, seed=5)
        assert [loss for part in parts for loss in part.lightning_module.losses] == oracle.lightning_module.losses
        return dict(oracle.model.state_dict())

    expected = run_ranks(3, work)[0]
    restore(run, {"model": (plain := Model())}, only="model")
    assert_same(dict(plain.state_dict()), expected)


class KeepsTheHook(pl.Callback):
    def __init__(self, hook):
        self.hook = hook

    def state_dict(self):
        names = ("iter", "error_dict", "p_memory_dict", "q_memory_dict")
        return {name: getattr(self.hook, name) for name in names}

    def load_state_dict(self, state):
        for name, value in state.items():
            setattr(self.hook, name, value)


def test_a_stateful_ddp_hook_is_named_and_a_callback_can_keep_it(run):
    class Compressing(DDPStrategy):
        def _register_ddp_hooks(self):  # Lightning registers hooks on GPUs only
            self.model.register_comm_hook(self._ddp_comm_state, power_sgd.powerSGD_hook)

    def losses(run, steps, is_kept=True, **options):
        # On gloo, the hook's collectives would race with DDP's own if they shared a group.
        hook = power_sgd.PowerSGDState(dist.new_group(), start_powerSGD_iter=2, min_compression_rate=1)
        strategy = Compressing(ddp_comm_state=hook, find_unused_parameters=True)
        return fit(run, strategy, steps, callbacks=[KeepsTheHook(hook)] * is_kept, **options).lightning_module.losses

    def work(rank):
        with pytest.warns() as said:
            expected = losses(f"{run}-oracle", 7, is_kept=False)
            assert losses(run, 3) + losses(run, 7, seed=5) == expected
        return sum("hook powerSGD_hook" in str(one.message) for one in said)

    assert run_ranks(2, work) == [1, 0]
