"""`prune` says why each folder stays."""

import shutil
from pathlib import Path

import pytest

from dist_ckpt import Best
from dist_ckpt.run import pins
from dist_ckpt.run import prune as pruning
from dist_ckpt.storage import open_store
from tests.support.commands import dist_ckpt
from tests.support.runs import entries, flip_byte, folder_of, save_steps


def reasons(run, *options):
    """By step, after checking that a dry run agrees, and that exactly these folders are left."""
    planned, done = (dist_ckpt("prune", run, *options, *dry, "--json").json for dry in (["--dry-run"], []))
    assert planned["kept"] == done["kept"]
    assert [one["location"] for one in done["kept"]] == [entry.folder.url for entry in entries(run)]
    return {one["step"]: " ".join(one["reasons"]) for one in done["kept"]}


def test_rules_pins_copies_and_unfinished_saves(run):
    save_steps(run, range(1, 10), metrics={step: {"loss": abs(step - 3)} for step in range(10)}, best=Best("loss"))
    folder_of(run, 9).delete("manifest.json")
    for step in (1, 3):
        dist_ckpt("pin", run, "--step", step)
    with pins.marking(open_store(run), entries(run)[4].id, "hold"):
        text = dist_ckpt("prune", run, "--keep-last", 2, "--dry-run").out
        assert reasons(run, "--keep-last", 2, "--keep-every", 4) == {
            1: "pinned",
            3: "best pinned",
            4: "keep-every",
            5: "being-copied",
            7: "keep-last",
            8: "latest keep-last keep-every",
            9: "unfinished",
        }
    assert "would keep step-00000003-g1-3  best, pinned\n" in text and "its job may still be running" in text


def test_abandoned_damaged_and_unreadable(run):
    save_steps(run, [1, 2, 3, 4])
    save_steps(run, [5], resume=1)
    flip_byte(folder_of(run, 2), "manifest.json")
    manifest = Path(folder_of(run, 3).url, "manifest.json")
    manifest.write_bytes(manifest.read_bytes().replace(b'{"version":1,', b'{"version":999,', 1))
    assert set(reasons(run).values()) == {"no-keep-last"}
    expected = {1: "keep-last", 2: "damaged", 3: "unreadable", 4: "abandoned", 5: "latest keep-last"}
    assert reasons(run, "--keep-last", 2) == expected
    assert reasons(run, "--keep-last", 1) == {3: "unreadable", 5: "latest keep-last"}
    flip_byte(folder_of(run, 5), "manifest.json")
    assert reasons(run, "--keep-last", 1) == {3: "none-sound", 5: "none-sound"}


def test_folders_from_elsewhere(run, tmp_path):
    save_steps(other := tmp_path / "other", [7])
    save_steps(run, [1, 2])
    late = shutil.move(folder_of(run, 2).url, tmp_path)
    save_steps(run, [3])
    for folder in (Path(late), Path(folder_of(other, 7).url)):
        shutil.copytree(folder, Path(run, folder.name))
    Path(run, "step-00000009-g1-9").mkdir()
    Path(run, "step-00000009-g1-9", "notes.txt").touch()
    found = reasons(run, "--keep-last", 1)
    assert found == {7: "other-run", 2: "other-history", 9: "other-files", 3: "latest keep-last"}


@pytest.mark.parametrize("meanwhile", ["pin", "save"])
def test_a_run_that_changes_while_the_latest_is_verified(run, monkeypatch, meanwhile):
    save_steps(run, [1, 2, 3])
    require_sound = pruning.require_sound

    def interrupted(*arguments):
        require_sound(*arguments)
        dist_ckpt("pin", run, "--step", 2) if meanwhile == "pin" else save_steps(run, [4])

    monkeypatch.setattr(pruning, "require_sound", interrupted)
    kept = dist_ckpt("prune", run, "--keep-last", 1, "--json").json["kept"]
    assert [one["step"] for one in kept] == [entry.id.step for entry in entries(run)]
    assert [(one["step"], one["reasons"][0]) for one in kept] == (
        [(2, "changed"), (3, "latest")] if meanwhile == "pin" else [(3, "changed"), (4, "latest")]
    )


def test_many_that_stay_for_one_reason_share_a_line(run):
    save_steps(run, range(1, 9))
    lines = dist_ckpt("prune", run).out.splitlines()
    assert len(lines) == 4 and lines[1].startswith("kept 6 more in between")
