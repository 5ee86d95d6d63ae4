"""The main job: save, stop and resume, at the same size and at another."""

import pytest
import torch.distributed as dist

from dist_ckpt import Checkpointer, CorruptCheckpointError, StepMismatchError
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, entries, flip_byte, folder_of, read_file
from tests.support.training import Trainer, assert_same


def uninterrupted(rank, layout, until):
    trainer = Trainer(layout).train(until)
    return trainer.snapshot(), trainer.losses, trainer.batches


def train_and_save(rank, location, layout, steps, background=False):
    trainer = Trainer(layout)
    with Checkpointer(location, trainer.state) as ckpt:
        for step in steps:
            trainer.train(step)
            saved = trainer.snapshot()
            (ckpt.save_async if background else ckpt.save)(step)
        trainer.train(steps[-1] + 2)  # while the last save may still be in flight
    return saved


def resume(rank, location, layout, until):
    trainer = Trainer(layout, seed=99)
    with Checkpointer(location, trainer.state) as ckpt:
        restored = trainer.resume(ckpt)
        at_restore = trainer.snapshot()
        trainer.train(until)
    return restored, at_restore, trainer.snapshot(), trainer.losses, trainer.batches


@pytest.mark.parametrize(("layout", "background"), [("fsdp", True), ("fsdp", False), ("ddp", True)])
def test_three_ranks_resume_bit_for_bit(location, layout, background):
    expected = run_ranks(3, uninterrupted, layout, 13)
    run_ranks(3, train_and_save, location, layout, [2, 7], background)
    for (final, losses, _), resumed in zip(expected, run_ranks(3, resume, location, layout, 13), strict=True):
        restored, _, resumed_final, resumed_losses, _ = resumed
        assert (restored.step, restored.saved_world_size, restored.reseeded) == (7, 3, [])
        assert resumed_losses == {step: losses[step] for step in range(8, 14)}
        assert_same(resumed_final, final)


@pytest.mark.parametrize("step", [0, 4, 5])
def test_a_process_without_a_group_resumes_bit_for_bit(location, step):
    final, losses, _ = uninterrupted(0, "plain", 12)
    train_and_save(0, location, "plain", [step])
    _, _, resumed_final, resumed_losses, _ = resume(0, location, "plain", 12)
    assert resumed_losses == {later: losses[later] for later in range(step + 1, 13)}
    assert_same(resumed_final, final)


@pytest.mark.parametrize("location", ["disk", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("saved_size", [1, 2, 3, 4])
def test_resharding_keeps_state_and_batches(location, saved_size):
    batches = uninterrupted(0, "plain", 7)[2]
    saved = run_ranks(saved_size, train_and_save, location, "fsdp", [3])[0]
    for size in {1, 2, 3, 4} - {saved_size}:
        results = run_ranks(size, resume, location, "fsdp", 7)
        for restored, at_restore, *_ in results:
            assert restored.saved_world_size == saved_size
            assert_same(at_restore, saved)
        for step in range(4, 8):
            assert [index for *_, seen in results for index in seen[step]] == batches[step]


def test_a_rank_with_another_step_commits_nothing(location):
    def save(rank):
        with Checkpointer(location, Trainer("fsdp").state) as ckpt:
            with pytest.raises(StepMismatchError) as caught:
                ckpt.save(6 if rank == 1 else 5)
            assert entries(location) == []
            ckpt.save(5)
        return str(caught.value)

    (message,) = set(run_ranks(3, save))
    assert "step 5 on ranks 0, 2; step 6 on rank 1" in message
    assert committed_steps(location) == [5]


SHARD, RECEIPT, MANIFEST = "rank-00001-000.safetensors", "rank-00002.json", "manifest.json"
DAMAGE = {
    "flipped": lambda folder, name, older: flip_byte(folder, name, -3),
    "flipped near the start": lambda folder, name, older: flip_byte(folder, name, 20),
    "truncated": lambda folder, name, older: folder.put(name, read_file(folder, name)[:-5]),
    "emptied": lambda folder, name, older: folder.put(name, b""),
    "extended": lambda folder, name, older: folder.put(name, read_file(folder, name) + b" "),
    "foreign": lambda folder, name, older: folder.put(name, read_file(older, name)),
    "missing": lambda folder, name, older: folder.delete(name),
}


@pytest.mark.parametrize(
    ("location", "low_memory"), [("disk", False), ("disk", True), ("s3", False)], indirect=["location"]
)
def test_damage_never_reaches_live_state(location, low_memory):
    def check(rank):
        trainer = Trainer("fsdp")
        with Checkpointer(location, trainer.state) as ckpt:
            ckpt.save(trainer.train(2).step)
            at_two = trainer.snapshot()
            ckpt.save(trainer.train(4).step)
            older, folder = folder_of(location, 2), folder_of(location, 4)
            for name in (SHARD, RECEIPT, MANIFEST):
                sound = read_file(folder, name)
                for kind, damage in DAMAGE.items():
                    if (name, kind) == (MANIFEST, "missing"):  # that is a save which never committed
                        continue
                    before = trainer.train(trainer.step + 1).snapshot()
                    if rank == 0:
                        damage(folder, name, older)
                    with pytest.raises(CorruptCheckpointError, match=r"rank-0000|manifest"):
                        ckpt.restore(4, low_memory=low_memory)
                    assert_same(trainer.snapshot(), before)
                    restored = trainer.resume(ckpt, low_memory=low_memory)
                    assert (restored.step, [event.step for event in restored.skipped]) == (2, [4]), (name, kind)
                    assert_same(trainer.snapshot(), at_two)
                    if rank == 0:
                        folder.put(name, sound)
                    dist.barrier()
            assert ckpt.restore().step == 4

    run_ranks(3, check)
