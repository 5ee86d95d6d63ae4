"""Each guard has a check that passes with it, and fails once `mutants.py` has removed it."""

import contextlib
import shutil
from unittest import mock

import pytest

from dist_ckpt import Checkpointer, CheckpointError, FencedError, StorageError
from dist_ckpt.dcp import writer
from dist_ckpt.run.deletion import delete_entry
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.run import Run
from dist_ckpt.storage import open_store
from dist_ckpt.storage.local import LocalStore
from tests.simulation import mutants, sweeps
from tests.simulation.search import run_seeds
from tests.support.runs import committed_steps, folder_of, read_file, restore_tiny, save_steps, tiny_state


def race(name):
    return lambda: sweeps.race_violations(name, False)


def nth_call(name, posix, kind):
    return lambda: sweeps.nth_call_violations(name, posix, kind)


# test_simulation.py shows that these find nothing in the code as it is.
SEARCHES = {
    "latest is kept": lambda: (one[::-1] for one in run_seeds(range(20)).violations),
    "overtaken listing": race("a reader and a job"),
    "fence after the commit": race("two jobs"),
    "fence before retention": race("two jobs"),
    "second look at pins": race("a job and a pin"),
    "deleting mark": race("a job and a pin"),
    "sync before deleting files": nth_call("commands", True, "power loss"),
}


@contextlib.contextmanager
def lost_reply(pattern):
    """The write lands, and then the store answers nothing."""
    create = LocalStore.create

    def create_and_fail(store, path, data):
        made = create(store, path, data)
        if pattern in path:
            raise StorageError("No answer.")
        return made

    with mock.patch.object(LocalStore, "create", create_and_fail), pytest.raises(StorageError):
        yield


def unsettled_manifest(run):
    late = []

    def delay(store, path, data):
        late.append((store, path, data))
        raise StorageError("No answer.")

    with Checkpointer(run, tiny_state(2)) as ckpt:
        ckpt.save(1)
        with mock.patch.object(LocalStore, "create", delay), pytest.raises(StorageError):
            ckpt.save(2)
    LocalStore.create(*late[0])
    assert restore_tiny(run).step == 2


def unconfirmed_claim(run):
    save_steps(run, [1, 2])
    with Checkpointer(run, tiny_state()) as ckpt:
        ckpt.restore()
        with lost_reply("generations"):
            ckpt.save(3)
        ckpt.restore(1)
        ckpt.save(1)


def missed_backup(run):
    backup = f"{run}-backup"
    for step in (1, 2):
        save_steps(run, [step], backup_to=backup)
    shutil.rmtree(run)
    shutil.move(backup, f"{backup}-away")
    open(backup, "w").close()  # so that it cannot be listed
    with Checkpointer(run, tiny_state(), backup_to=backup) as ckpt:
        open_store(backup).delete("")
        shutil.move(f"{backup}-away", backup)
        ckpt.save(ckpt.restore().step)
    assert restore_tiny(run, backup_to=backup).location.startswith(f"{run}/")


def owner_of_the_claim(run):
    save_steps(f"{run}-rival", [1])
    with mock.patch.object(LocalStore, "honours_create", return_value=False), Checkpointer(run, tiny_state()) as ckpt:
        ckpt.save(1)
        shutil.copy(f"{run}-rival/generations/000001", f"{run}/generations")
        with contextlib.suppress(FencedError):
            ckpt.save(2)
    assert committed_steps(run) == [1]


def committed_since_the_listing(run):
    save_steps(run, [1])
    folder = folder_of(run, 1)
    manifest = read_file(folder, "manifest.json")
    folder.delete("manifest.json")
    ledger = Ledger(Run(open_store(run)))
    (unfinished,) = ledger.refresh().entries
    folder.put("manifest.json", manifest)
    delete_entry(ledger, unfinished)
    assert committed_steps(run) == [1]


def byte_coverage(run):
    plan_files = writer.plan_files
    with (
        mock.patch.object(writer, "plan_files", lambda rank, chunks: plan_files(rank, chunks[:-1])),
        contextlib.suppress(CheckpointError),
    ):
        save_steps(run, [1])
    assert committed_steps(run) == []


SCENARIOS = {
    scenario.__name__.replace("_", " "): scenario
    for scenario in (
        unsettled_manifest,
        unconfirmed_claim,
        missed_backup,
        owner_of_the_claim,
        committed_since_the_listing,
        byte_coverage,
    )
}


def test_every_mutant_has_a_check():
    assert sorted(mutants.MUTANTS) == sorted([*SEARCHES, *SCENARIOS])


@pytest.mark.parametrize("guard", SEARCHES)
def test_the_simulator_notices_a_missing_guard(guard):
    with mutants.applied(guard):
        assert any(SEARCHES[guard]())


@pytest.mark.parametrize("guard", SCENARIOS)
def test_a_scenario_notices_a_missing_guard(guard, tmp_path):
    SCENARIOS[guard](str(tmp_path / "with"))
    with mutants.applied(guard), pytest.raises((AssertionError, CheckpointError)):
        SCENARIOS[guard](str(tmp_path / "without"))
