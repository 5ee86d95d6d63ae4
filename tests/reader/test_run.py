"""A run's steps, its lookups, and following it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dist_ckpt import (
    Best,
    Checkpointer,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatVersionError,
    StorageError,
    UsageError,
    open_run,
)
from dist_ckpt.runtime import Runtime
from tests.state.jobs import save
from tests.support.disks import after
from tests.support.proxy import ALWAYS, Proxy
from tests.support.ranks import RankGroup, run_ranks
from tests.support.runs import flip_byte, folder_of, read_file, save_steps, tiny_state
from tests.support.training import Trainer, assert_same

ROOT = Path(__file__).parents[2]


def steps(checkpoints):
    return [saved.step for saved in checkpoints]


def test_steps_are_fresh_and_follow_the_current_history(location):
    run = open_run(location)
    save_steps(location, [0, 10, 20, 30], best=Best("loss"), metrics={10: {"loss": 1}, 30: {"loss": 0}})
    assert (run.steps, run["best"].step) == ([0, 10, 20, 30], 30)
    save_steps(location, [15], resume=10, best=Best("loss"))
    save_steps(location, [15], best=Best("loss"), metrics={15: {"loss": 5}})
    assert run.steps == steps(run) == steps(reversed(run))[::-1] == [0, 10, 15] and len(run) == 3
    assert run[15] == run["latest"] == run[np.int64(15)] == run[torch.tensor(15)] == list(run)[-1]
    assert (run[15].metrics, run["best"].step, run[0].metrics) == ({"loss": 5}, 10, {})
    assert all(one in run for one in (0, np.int32(10), "latest", "best", run[10]))
    assert not any(one in run for one in (5, 30, -1, "10", None, True, [], 10.5))
    folder_of(location, 0).delete("manifest.json")  # as retention begins
    assert run.steps == [10, 15]


def test_a_failed_lookup_says_what_there_is(run):
    save_steps(run, range(0, 120, 10))
    opened = open_run(run)
    for which, error, message in (
        (111, CheckpointNotFoundError, r"^/.*Of its 12 steps, the nearest are: 20, 30, .*, 110\.$"),
        ("best", CheckpointNotFoundError, "without best="),
        *((which, UsageError, '"latest", "best" or a step') for which in (-1, "10", 1.0, True, None, slice(2))),
    ):
        with pytest.raises(error, match=message) as caught:
            opened[which]
        assert isinstance(caught.value, KeyError)
    assert "steps 20, 30" in repr(opened) and "older ones are not shown" in opened._repr_html_()
    for timeout in (-1, float("nan"), "5", True):
        with pytest.raises(UsageError, match="timeout"):
            opened.follow(timeout)


def test_a_place_where_no_job_has_written_is_told_from_a_run_with_no_checkpoint_yet(location, caplog):
    run = open_run(location)
    assert "Check the location" in caplog.text and run.steps == [] == list(run.follow(0))
    assert "no checkpoint" in repr(run) and "latest" not in run and not os.path.exists(location)
    with pytest.raises(CheckpointNotFoundError, match="Check the location"):
        run["latest"]
    with Checkpointer(location, tiny_state(), every_steps=100) as ckpt:
        ckpt.maybe_save(1)
        caplog.clear()
        with pytest.raises(CheckpointNotFoundError, match="no checkpoint yet"):
            open_run(location)["latest"]
        assert not caplog.text


def test_what_cannot_become_a_run_is_refused_at_once(s3_endpoint, tmp_path):
    (tmp_path / "file").touch()
    for place, error in (("s3://no-such-bucket/run", StorageError), (tmp_path / "file", StorageError), (5, UsageError)):
        with pytest.raises(error):
            open_run(place)


def test_damaged_and_unfinished_checkpoints(run, caplog):
    shutil.copytree(ROOT / "tests/frozen/format-1-damaged", run)
    opened = open_run(run)
    assert opened.steps == steps(opened) == [1, 2, 4] and caplog.text.count("Step 3 is passed over") == 1
    assert "step 3 cannot be read" in repr(opened)
    for call, error in ((lambda: opened[3], CorruptCheckpointError), (lambda: opened[5], CheckpointNotFoundError)):
        with pytest.raises(error):
            call()
    flip_byte(folder_of(run, 4), "manifest.json")
    assert opened["latest"].step == 2 and "Step 4 is passed over" in caplog.text
    assert steps(opened.follow(0)) == [2]


def test_a_newer_format_is_never_passed_over(run):
    save_steps(run, [1, 2])
    folder = folder_of(run, 2)
    folder.put("manifest.json", read_file(folder, "manifest.json").replace(b'"version":1', b'"version":9', 1) + b" ")
    for call in (lambda run: run["latest"], list, lambda run: list(run.follow(0))):
        with pytest.raises(FormatVersionError):
            call(open_run(run))


def test_reading_writes_nothing_and_draws_nothing(run, disks):
    save_steps(run, [1, 2])
    disks.calls.clear()
    before, opened = torch.get_rng_state(), open_run(run)
    assert [dict(saved)["weights"][0, 0] for saved in (*opened, *opened.follow(0), opened[1])] == [1, 2, 2, 1]
    assert {call.split()[0] for call in disks.calls} == {"list", "read", "fetch"}
    assert torch.equal(torch.get_rng_state(), before)


def test_one_rank_reads_while_the_others_are_elsewhere(run):
    def evaluate(rank):
        save_steps(run, [1])
        found = open_run(run)["latest"]["weights"].sum().item() if rank == 1 else None
        dist.barrier()
        return found

    assert run_ranks(3, evaluate) == [None, 15, None]


def test_listing_needs_no_torch(run):
    save(run, Trainer().train(1).state, config={"lr": 1})
    script = "import sys, dist_ckpt; run = dist_ckpt.open_run(sys.argv[1]); saved = next(run.follow())\n"
    script += "print(run, saved, saved.keys(), saved.config, run.steps, 'torch' in sys.modules)"
    ran = subprocess.run([sys.executable, "-c", script, run], cwd=ROOT, capture_output=True, text=True)
    assert ran.stdout.endswith("[1] False\n"), ran


def test_display_is_short_and_inert_and_survives_an_outage(tmp_path, disks):
    place, odd = tmp_path / "<i>run", "<script>\x1b[2J$x$"
    many = {f"{odd}{number}" + "x" * 150: 1.0 for number in range(60)}
    with Checkpointer(place, {name: {} for name in many}, config={odd: odd * 500, **many}) as ckpt:
        ckpt.save(7, metrics=many)
    run = open_run(place)
    saved = run[7]
    pages = [run._repr_html_(), saved._repr_html_()]
    assert all("&lt;script&gt;" in page for page in pages)
    assert "steps 7" in repr(run) and "step 7" in repr(saved) and "world size 1" in repr(saved)
    with disks.down(place):
        assert "cannot be read now" in repr(run) and saved._repr_html_() == pages[1]
        pages.append(run._repr_html_())
    assert all(len(text) < 4000 and text.isprintable() for text in (*pages, repr(run), repr(saved)))
    assert not any(re.search(r"<script|<i>|\$x", page) for page in pages)


def test_display_gives_up_on_a_store_that_keeps_failing(s3_endpoint, s3_location, monkeypatch):
    monkeypatch.setattr("dist_ckpt.reader.run._DISPLAY_SECONDS", 0.3)
    with Proxy(s3_endpoint) as proxy:
        run = open_run(s3_location, storage_options=proxy.options)
        proxy.add(503, times=ALWAYS)
        assert "cannot be read now" in repr(run)


def test_following_through_restarts_rollbacks_and_retention(location):
    save_steps(location, [1, 2])
    following = open_run(location).follow(0)
    save_steps(location, [3, 4])
    assert steps(following) == [2, 3, 4] and steps(following) == []
    save_steps(location, [4, 5])
    save_steps(location, [5, 6, 7])
    assert [next(following).location[-13:] for _ in range(2)] == ["00000004-g3-1", "00000005-g4-1"]
    save_steps(location, [4, 5], resume=3)
    assert steps(following) == [4, 5]
    save_steps(location, [6, 7, 8], keep_last=1)
    assert steps(following) == [8]
    save(location, tiny_state(), 1)
    assert steps(following) == [1]


def test_following_a_folder_that_is_emptied_and_trained_again(run):
    save_steps(run, [1, 2, 3])
    following = open_run(run).follow(0)
    assert steps(following) == [3]
    shutil.rmtree(run)
    save_steps(run, [1, 2])
    assert steps(following) == [1, 2]


def test_following_passes_what_is_deleted_as_it_is_opened_and_goes_on_after_an_outage(run, disks, caplog):
    save_steps(run, [1])
    following = open_run(run).follow(0)
    disks.add("read .*step-00000001.*manifest", after(lambda: save_steps(run, [2], keep_last=1)))
    assert steps(following) == [2] and "deleted meanwhile" in caplog.text
    save_steps(run, [3])
    with disks.failing("read .*step-00000003"), pytest.raises(StorageError):
        next(following)
    assert steps(following) == [3]


def test_waiting_costs_one_listing_every_few_seconds(s3_endpoint, s3_location, monkeypatch):
    save_steps(s3_location, [1, 2])
    pauses = []
    with Proxy(s3_endpoint) as proxy:
        following = open_run(s3_location, storage_options=proxy.options).follow(60)
        next(following)
        proxy.requests.clear()
        monkeypatch.setattr(Runtime, "sleep", lambda _, seconds: pauses.append(seconds))
        monkeypatch.setattr(Runtime, "monotonic", lambda _: sum(pauses))
        assert list(following) == [] and sum(pauses) == pytest.approx(60) and max(pauses) == 5
        assert len(proxy.requests) == len(pauses) + 2 < 40


def test_ctrl_c_ends_the_wait_and_loses_nothing(run, monkeypatch):
    following, sleep = open_run(run).follow(), Runtime.sleep
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runtime, "sleep", lambda *arguments: (signal.raise_signal(signal.SIGINT), sleep(*arguments)))
        next(following)
    save_steps(run, [1])
    assert next(following).step == 1


@pytest.mark.slow
def test_an_evaluator_beside_a_live_trainer_that_keeps_one_checkpoint(location, tmp_path):
    last, first_is_read = 12, tmp_path / "read"

    def train(rank):
        trainer, weights = Trainer("fsdp"), {}
        with Checkpointer(location, trainer.state, keep_last=1) as ckpt:
            for step in trainer.steps(last):
                weights[step] = trainer.snapshot()["weights"]
                ckpt.save(step)
                while not first_is_read.exists():
                    time.sleep(0.01)
        return weights

    seen = []
    with RankGroup(3, train) as trainers:
        run = open_run(location)
        for saved in run.follow(timeout=120):
            try:
                seen.append((saved.step, saved.state_dict("model")))
            except CheckpointNotFoundError as error:
                assert "was deleted after it was opened" in str(error)
            assert max(run.steps) >= saved.step <= run["latest"].step
            first_is_read.touch()
            if saved.step == last:
                break
        weights = trainers.results()[0]
    order = [step for step, _ in seen]
    assert order == sorted({1, *order, last}) and run.steps == [last]
    assert_same(dict(seen), {step: weights[step] for step in order})


def test_the_manual_s_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained, model, evaluated = Trainer(), Trainer(seed=5).model, []
    with Checkpointer("runs/gpt", trained.state, best=Best("loss"), config={"lr": 0.01}) as ckpt:
        for step in (500, 1000):
            ckpt.save(step, metrics={"loss": trained.train(step // 500).losses[step // 500]})
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "evaluate": evaluated.append}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/reading.md").read_text(), re.DOTALL):
        exec(block.replace("timeout=3600", "timeout=0"), names)
    assert evaluated == [model]
    assert_same(model.state_dict(), trained.model.state_dict())
