import pytest

from dist_ckpt import Checkpointer
from tests.frozen import incremental_job
from tests.frozen.listing import sound_steps
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, whole


@pytest.mark.parametrize("step", [1, 3])
def test_a_written_and_a_cloned_checkpoint_restore_at_another_size(thaw, step):
    run = thaw(incremental_job.NAME)

    def restore(rank):
        model = incremental_job.build()
        with Checkpointer(run, {"model": model}) as ckpt:
            ckpt.restore(step)
        assert_same(whole(model.state_dict()), incremental_job.weights_at(step))

    run_ranks(3, restore)


def test_the_commands_still_know_what_was_cloned(thaw):
    run = thaw(incremental_job.NAME)
    rows = dist_ckpt("list", run, "--json").json["checkpoints"]
    assert [row["written_bytes"] < row["bytes"] for row in rows] == [False, False, True]
    assert sound_steps(run) == [1, 2, 3]
