"""A stream's state in checkpoints, and in the commands that read them."""

import functools
import itertools
import os
import signal

import pytest
import torch

from dist_ckpt import Checkpointer, ElasticStream, StepMismatchError, open_run
from tests.data.streams import Seekable, job, joined, noisy_tokens, numbers, plain, take
from tests.state.jobs import assert_refused, mlp, restore, save
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks

OPTIONS = {"lanes": 6, "weights": [2, 1], "shuffle_buffer": 36, "transform": noisy_tokens, "pack_to": 5}
BALLAST = {"small": None, "long": "x" * 3000, "tensors": (torch.arange(4), bytes(20_000))}


def mixture(ballast=None):
    return [numbers(31), functools.partial(Seekable, count=50, first=1000, ballast=ballast)]


def train(rank, run, until, ballast=None, peers=1, workers=0, killed_at=None):
    place = {"dp_rank": rank // peers, "dp_size": torch.distributed.get_world_size() // peers}
    stream, seen = ElasticStream(mixture(ballast), 12, num_workers=workers, **place, **OPTIONS), []
    with Checkpointer(run, {"data": stream}) as ckpt:
        restored = ckpt.restore()
        for step, rows in zip(range(restored.step + 1 if restored else 1, until + 1), stream, strict=False):
            seen.append(plain(rows))
            if step == killed_at:
                os.killpg(0, signal.SIGKILL)  # the rank's own group, with its workers
            if step % 3 == 0:
                ckpt.save(step)
    return seen


@pytest.mark.parametrize("ballast", BALLAST.values(), ids=BALLAST)
def test_a_killed_job_resumes_at_other_sizes(run, ballast):
    expected, _ = job(mixture(), 12, 15, **OPTIONS)
    run_ranks(3, train, run, 9, ballast, 1, 1, 5, may_die=True)
    assert joined(run_ranks(2, train, run, 9, ballast)) == expected[3:9]
    shares = run_ranks(4, train, run, 12, ballast, 2)  # pairs of ranks read the same data
    assert joined(shares[::2]) == joined(shares[1::2]) == expected[9:12]

    saved, stream = open_run(run)["latest"], ElasticStream(mixture(), 12, **OPTIONS)
    stream.load_state_dict(saved.state_dict("data"))
    assert take(stream, 3) == expected[12:]
    assert saved["data/steps"] == 12 and "data/positions/5/items" in saved.keys()  # noqa: SIM118
    assert "lanes=6" in dist_ckpt("inspect", run).out
    assert dist_ckpt("verify", run).code == 0
    assert dist_ckpt("resume", run, "--dry-run", "--json", "--", __file__).json["data"][0]["steps"] == 12


def test_ranks_at_different_steps_cannot_save(run):
    def rank_job(rank):
        stream = ElasticStream(Seekable, 4)
        take(stream, 1 + rank)
        with pytest.raises(StepMismatchError):
            save(run, {"data": stream})

    run_ranks(2, rank_job)


def test_a_background_save_has_the_position_at_its_call_and_a_rollback_returns_to_it(run):
    stream = ElasticStream(mixture(), 12, **OPTIONS)
    with Checkpointer(run, {"data": stream}) as ckpt:
        take(stream, 2)
        saving = ckpt.save_async(2)
        expected = take(stream, 4)
        saving.result()
        ckpt.restore()
    assert take(stream, 4) == expected


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"seed": 1}, "Pass seed=0"),
        ({"lanes": 3}, "Pass lanes=6"),
        ({"lanes": 12}, "Pass lanes=6"),
        ({"shuffle_buffer": 48}, "Pass shuffle_buffer=36"),
        ({"pack_to": None}, "Pass pack_to=5"),
        ({"source": mixture()[:1], "weights": None}, "Pass the same sources"),
        ({"source": mixture()[::-1]}, "Pass the same sources"),
    ],
)
def test_a_changed_stream_is_refused_and_the_way_out_works(run, change, match):
    arguments = {"source": mixture(), "global_batch_size": 12, **OPTIONS}
    stream, changed = ElasticStream(**arguments), ElasticStream(**{**arguments, **change})
    take(stream, 2)
    save(run, {"model": mlp(), "data": stream})
    assert_refused(run, {"model": mlp(), "data": changed}, f"{match}.*a new name")
    assert restore(run, {"model": mlp(), "other": changed}, allow_missing=True, allow_extra=True).step == 1


def test_resume_shows_the_position_and_checks_the_size(run):
    run_ranks(2, train, run, 9)

    def resume(size, *words):
        return dist_ckpt("resume", run, "--world-size", size, "--dry-run", *words, "--", __file__)

    lanes = job(mixture(), 12, 9, **OPTIONS)[1]["positions"].values()
    passes = [[one(lane["sources"][n]["passes"] for lane in lanes) for one in (min, max)] for n in range(2)]
    position = {"name": "data", "steps": 9, "lanes": 6, "global_batch_size": 12, "passes": passes}
    assert resume(3, "--json").json["data"] == [position]
    assert "'data' goes on after 9 global batches" in resume(3).out
    refused = resume(4)
    assert refused.code and "Sizes that would do: 1, 2, 3" in " ".join(refused.err.split())
    assert resume(4, "--skip-size-check").code == 0


def test_resume_warns_of_uneven_lanes_that_no_single_rank_could_see(run):
    def rank_job(rank):
        stream = ElasticStream(lambda lane, lanes: range(1 + 9 * lane), 2)
        take(stream, 9)
        save(run, {"data": stream})

    run_ranks(2, rank_job)
    (warning,) = dist_ckpt("resume", run, "--dry-run", "--json", "--", __file__).json["warnings"]
    assert "oversampled" in warning


@pytest.mark.parametrize("ballast", BALLAST.values(), ids=BALLAST)
def test_diff_compares_positions_and_not_world_sizes(tmp_path, ballast):
    for name, size, steps in [("a", 1, 3), ("b", 2, 3), ("c", 1, 6)]:
        run_ranks(size, train, tmp_path / name, steps, ballast)
    codes = [dist_ckpt("diff", tmp_path / "a", tmp_path / name, "--only", "data").code for name in "bc"]
    assert codes == [0, 1]


def test_an_export_has_all_lanes(run, tmp_path):
    run_ranks(2, train, run, 3)
    assert dist_ckpt("export", run, tmp_path / "state.pt", "--format", "torch").code == 0
    stream = ElasticStream(mixture(), 12, **OPTIONS)
    stream.load_state_dict(torch.load(tmp_path / "state.pt")["data"])
    assert plain(next(itertools.islice(stream, 1))) == job(mixture(), 12, 4, **OPTIONS)[0][3]
