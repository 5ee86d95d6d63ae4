"""The protocol keeps its promises in random schedules, in every overlap of two actors, and whichever call fails."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation import sweeps
from tests.simulation.search import run_seeds
from tests.simulation.world import World


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_random_schedules(first):
    """`python -m tests.simulation --trace SEED` shows what happened."""
    tally = run_seeds(range(first, first + 1000))
    assert tally.violations == [] and tally.schedules > 700


def test_random_schedules_with_incremental_saves():
    tally = run_seeds(range(200), features=["incremental"])
    assert tally.violations == [] and tally.clones > 1000


def test_random_schedules_with_nodes():
    tally = run_seeds(range(250), features=["nodes"])
    assert tally.violations == [] and tally.restores["local"] > 100


@pytest.mark.parametrize(
    "seed", [127493, 280398], ids=["a rollback past a command's copy", "an acknowledgement after the successor rotted"]
)
def test_rare_schedules_that_the_judge_must_allow(seed):
    assert World(seed).run().model.violations == []


@pytest.mark.parametrize("name", sweeps.RACES)
@pytest.mark.slow
def test_overlaps(name):
    """`python -m tests.simulation --sweeps` leaves none out."""
    stride = 11 if "two disks" in name else 3
    assert [*sweeps.race_violations(name, False, stride), *sweeps.race_violations(name, True, 2 * stride)] == []


@pytest.mark.parametrize("fault", sweeps.FAULTS, ids=str)
@pytest.mark.parametrize("name", sweeps.STORIES)
@pytest.mark.slow
def test_a_fault_at_one_call_after_another(name, fault):
    assert list(sweeps.nth_call_violations(name, *fault, stride=3)) == []


@pytest.mark.parametrize(
    ("seed", "features"),
    [(102251, ["incremental", "nodes"]), (7513, ["incremental"]), (24423, ["incremental"])],
    ids=["a fenced job whose restore failed", "a copier that takes over", "two copiers at once"],
)
def test_rare_schedules_that_once_broke_a_promise(seed, features):
    assert World(seed, features=features).run().model.violations == []


def test_a_seed_replays():
    first, second = (World(7, trace=True).run().trace for _ in range(2))
    assert first == second and len(first) > 50


def test_the_command_needs_no_torch_and_fails_on_a_violation():
    def simulate(*words):
        script = "import sys; sys.modules['torch'] = None; from tests.simulation.__main__ import main; sys.exit(main())"
        command = [sys.executable, "-c", script, "--first-seed", "5", *words]
        return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    sound, broken = simulate("--schedules", "20"), simulate("--schedules", "40", "--mutant", "latest is kept")
    assert sound.returncode == 0 and sound.stdout.splitlines()[-1].startswith("20 schedules with a fault"), sound
    assert broken.returncode == 1 and "VIOLATION" in broken.stdout
    assert "the newest acknowledged checkpoint was lost" in broken.stdout
