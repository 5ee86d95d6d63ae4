"""A fit that the release's `ElasticCheckpoint` saved."""

import shutil

import pytest
import torch

from tests.frozen.lightning_job import BATCHES, EPOCH_END, LAST, PREEMPTED, by_hand, fit
from tests.frozen.listing import sound_steps
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize(("start", "size"), [(PREEMPTED, 2), (PREEMPTED, 1), (EPOCH_END, 2)])
def test_the_fit_resumes_and_finishes(thaw, start, size):
    run = thaw("format-1-lightning")
    if start == EPOCH_END:
        shutil.rmtree(run / "step-00000006-g1-2")

    def finish(rank):
        trainer = fit(run)
        model, (optimizer,) = trainer.lightning_module, trainer.optimizers
        assert_same((model.weight.detach(), optimizer.state[model.weight]["momentum_buffer"]), by_hand(LAST))
        assert model.batches == [torch.tensor(batch).chunk(size)[rank].tolist() for batch in BATCHES[start:]]
        assert model.draws[0] == torch.rand(1, generator=torch.Generator().manual_seed(10 * start + rank)).item()
        assert (trainer.global_step, trainer.callbacks[0].count, model.epochs_begun) == (LAST, LAST, [0, 1, 2])

    run_ranks(size, finish)
    assert sound_steps(run) == sorted({EPOCH_END, start, 2 * EPOCH_END, LAST})
