"""`dist-ckpt resume` up to the start of torchrun: plans, refusals and confirmation."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from torch.distributed.run import config_from_args, parse_args

from dist_ckpt import Checkpointer, ElasticDataLoader, PerRank
from dist_ckpt.cli import main
from dist_ckpt.format.document import seal
from dist_ckpt.format.manifest import Command, Provenance
from dist_ckpt.launcher import torchrun as launch
from dist_ckpt.run.handoff import Handoff
from tests.support.ranks import run_ranks
from tests.support.runs import entries, flip_byte, folder_of, save_steps

STAND_IN = (
    "import json, os, sys; json.dump([sys.argv[2:], os.getcwd(), dict(os.environ)], open(sys.argv[1], 'w')); "
    "sys.exit(int(os.environ.get('EXIT_WITH', 0)))"
)


class Resume:
    """Runs the command in this process, with a stand-in for torchrun that notes how it was started."""

    def __init__(self, folder, capsys):
        self.note, self._capsys = folder / "started.json", capsys

    def __call__(self, *arguments, code=0):
        self.note.unlink(missing_ok=True)
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["resume", *map(str, arguments)])
        text = "".join(self._capsys.readouterr())
        assert exit.value.code == code, text
        return text

    def plan(self, run, *options):
        plan = json.loads(self(run, "--dry-run", "--json", *options, "--", "train.py"))
        assert not self.note.exists()
        return plan

    def refusal(self, *arguments, code=2):
        text = self(*arguments, code=code)
        assert not self.note.exists()
        return text

    def started(self):
        """torchrun's own reading of its arguments, its folder and its environment."""
        arguments, folder, environment = json.loads(self.note.read_text())
        return parse_args(arguments), folder, environment


@pytest.fixture
def resume(tmp_path, monkeypatch, capsys):
    command = Resume(tmp_path, capsys)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "_TORCHRUN", [sys.executable, "-S", "-c", STAND_IN, str(command.note)])
    Path("train.py").touch()
    return command


def save_loaders(rank, folder):
    for name, place in {"plain": {}, "grouped": {"dp_rank": rank // 2, "dp_size": 2}}.items():
        loader = ElasticDataLoader(range(60), 12, **place)
        state = {"data": loader, "counts": PerRank(torch.tensor([rank]))} if place else {"data": loader}
        with Checkpointer(folder / name, state) as ckpt:
            for step, _ in zip((1, 2), loader, strict=False):
                ckpt.save(step)


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four-ranks")
    run_ranks(4, save_loaders, folder)
    return folder


def record(run, command):
    save_steps(run, [1])
    entry = entries(run)[-1]
    manifest = msgspec.structs.replace(entry.open().manifest, provenance=Provenance(command=command))
    entry.folder.put("manifest.json", seal(manifest))


def test_the_plan_says_what_happens(resume, four_ranks):
    run = four_ranks / "plain"
    plan = resume.plan(run, "--world-size", 3)
    assert (plan["step"], plan["saved_world_size"], plan["world_sizes"]) == (2, 4, [3])
    assert plan["bytes"] == entries(run)[-1].summary.bytes
    assert plan["data"] == [{"name": "data", "epoch": 0, "consumed": 24, "length": 60, "global_batch_size": 12}]
    assert (plan["rng"], plan["warnings"], plan["rollback"]) == ("fewer", [], None)
    assert [resume.plan(run)[name] for name in ("rng", "world_sizes")] == ["same", [4]]
    text = resume(run, "--world-size", 6, "--step", 1, "--dry-run", "--", "train.py")
    for part in ("step 1,", "4 -> 6", "new ranks get derived", "after 12 of 60 samples", "to step 1, once"):
        assert part in text


def test_a_size_that_cannot_divide_the_batch_is_refused(resume, four_ranks):
    run = four_ranks / "plain"
    assert "Sizes that would do: 1, 2, 3, 4, 6, 12" in resume.refusal(run, "--world-size", 5, "--", "train.py")
    assert "cannot be divided" in resume.plan(run, "--world-size", 5, "--skip-size-check")["warnings"][0]
    elastic = resume.plan(run, "--nnodes", "1:5", "--nproc-per-node", 2, "--rdzv-endpoint", "127.0.0.1:1")
    assert elastic["world_sizes"] == [2, 4, 6, 8, 10]
    assert "world size is 8, 10" in elastic["warnings"][0]


def test_what_only_the_script_can_know_is_a_warning(resume, four_ranks):
    def warnings(size):
        return " ".join(resume.plan(four_ranks / "grouped", "--world-size", size)["warnings"])

    assert warnings(4) == ""
    assert "groups" not in warnings(8)  # 8 does not divide the batch, but its 4 pairs do
    assert "counts: per-rank state" in warnings(8)
    assert "among 5 data-parallel ranks" in warnings(10)
    assert "do not form such groups" in warnings(3)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("--step 7 -- train.py", 3, "no checkpoint of step 7. It has: 2, 1"),
        ("--again -- train.py", 2, "needs --step"),
        ("--world-size 0 -- train.py", 2, "--world-size"),
        ("--world-size 999999 -- train.py", 2, "ranks at most"),
        ("--nnodes 3:1 -- train.py", 2, "a range such as 1:4"),
        ("--nnodes 3 --world-size 4 -- train.py", 2, "spread evenly over 3 nodes"),
        ("--nnodes 2 --nproc-per-node 3 --world-size 4 -- train.py", 2, "make 6"),
        ("--nnodes 2 -- train.py", 2, "--rdzv-endpoint"),
        ("--nnodes 1:2 -- train.py", 2, "Give the job's size"),
        ("-- trian.py", 2, "no script 'trian.py'"),
        ("-- python train.py", 2, "Leave it out"),
        ("-- --tee=3 train.py", 2, "PET_TEE"),
        ("-- -m", 2, "-m and a module"),
    ],
)
def test_refusals(resume, four_ranks, arguments, code, cause):
    assert cause in resume.refusal(four_ranks / "plain", *arguments.split(), code=code)


def test_an_empty_run_starts_only_when_allowed(resume, location):
    assert "--allow-empty" in resume.refusal(location, "--world-size", 2, "--", "train.py", code=3)
    resume.refusal(location, "--world-size", 2, "--allow-empty", "--step", 0, "--", "train.py", code=3)
    assert "Give the job's size" in resume.refusal(location, "--allow-empty", "--", "train.py")
    assert "No command is recorded" in resume.refusal(location, "--allow-empty", "--world-size", 2)
    assert "starts fresh" in resume(location, "--world-size", 2, "--allow-empty", "--", "train.py")
    save_steps(location, [5])
    assert resume.plan(f"{location}/", "--allow-empty")["step"] == 5


def test_a_missing_bucket_is_not_an_empty_run(resume, s3_endpoint):
    resume.refusal("s3://no-such-bucket/run", "--world-size", 1, "--allow-empty", "--", "train.py", code=5)


def test_damage_is_skipped_but_never_becomes_a_fresh_start(resume, run):
    save_steps(run, [1, 2])
    assert "one checkpoint" in resume.refusal(folder_of(run, 2).url, "--", "train.py")
    folder_of(run, 2).put("rank-00000-000.safetensors", b"short")
    plan = resume.plan(run)
    assert (plan["step"], [one["step"] for one in plan["skipped"]]) == (1, [2])
    resume.refusal(run, "--step", 2, "--", "train.py", code=4)
    flip_byte(folder_of(run, 1), "rank-00000.json", 40)
    resume.refusal(run, "--allow-empty", "--world-size", 1, "--", "train.py", code=4)


def test_the_backup_serves_when_the_disk_is_gone(resume, run, tmp_path):
    backup = str(tmp_path / "backup")
    save_steps(run, [3], backup_to=backup)
    shutil.rmtree(run)
    assert f"in {backup}/step-" in resume(run, "--backup", backup, "--", "train.py")
    environment = resume.started()[2]
    assert (environment["DIST_CKPT_RUN"], environment["DIST_CKPT_BACKUP"]) == (run, backup)


def test_a_step_is_rolled_back_to_once_unless_asked_again(resume, run, monkeypatch):
    def job(steps, *options):
        text = resume(run, "--step", 1, *options, "--", "train.py")
        with monkeypatch.context() as patch:
            patch.setenv("DIST_CKPT_RESUME", resume.started()[2]["DIST_CKPT_RESUME"])
            with Checkpointer(run, {"weights": torch.zeros(5, 3)}) as ckpt:
                start = ckpt.restore().step
                for step in steps:
                    ckpt.save(step)
        assert f"step {start}," in text
        return start, "--again goes back" in text

    save_steps(run, [1, 2, 3])
    assert job([]) == (1, False)
    assert job([2]) == (1, False)  # the job before it committed nothing
    assert job([4]) == (2, True)
    assert job([5], "--again") == (1, False)
    assert job([]) == (5, True)


def test_torchrun_gets_the_script_s_arguments_untouched(resume, tmp_path, monkeypatch):
    run = tmp_path / "my run [é]"
    save_steps(run, [1])
    own = ["--run", "a b", "--n", "--", "$(touch x); `y`", "", "--step=4", "--api-key", "hunter2"]
    monkeypatch.setenv("EXIT_WITH", "1")
    text = resume(run, "--world_size=2", "--max_restarts", 3, "--", "train.py", *own, code=1)
    assert "hunter2" not in text
    args, _, environment = resume.started()
    assert (args.training_script, args.training_script_args) == ("train.py", own)
    assert (args.nproc_per_node, args.max_restarts) == ("2", 3)
    assert (args.rdzv_endpoint, args.local_addr) == ("127.0.0.1:0", "127.0.0.1")
    assert environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] == "1"
    assert msgspec.json.decode(environment["DIST_CKPT_RESUME"], type=Handoff).run == str(run)


def test_multi_node_options_reach_torchrun(resume, run, monkeypatch):
    def config(options):
        resume(run, *options.split(), "--", "-m", "my.train", "x")
        found, _, arguments = config_from_args(resume.started()[0])
        assert arguments == ["-u", "-m", "my.train", "x"]
        return found

    save_steps(run, [1])
    elastic = config("--world-size 8 --nnodes 1:4 --rdzv-endpoint 127.0.0.1:7 --rdzv-id j --rdzv-conf is_host=1")
    assert (elastic.min_nodes, elastic.max_nodes, elastic.nproc_per_node, elastic.run_id) == (1, 4, 2, "j")
    assert (elastic.rdzv_backend, elastic.rdzv_configs["is_host"]) == ("c10d", "1")
    monkeypatch.setenv("PET_NNODES", "2")
    static = config("--world-size 8 --node-rank 1 --master-addr 127.0.0.1 --master-port 7")
    assert (static.max_nodes, static.nproc_per_node, static.rdzv_configs["rank"]) == (2, 4, 1)
    assert (static.rdzv_backend, static.rdzv_endpoint) == ("static", "127.0.0.1:7")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_recorded_command_runs_only_when_confirmed(resume, run, tmp_path, monkeypatch):
    script, folder = os.path.abspath("train.py"), tmp_path / "elsewhere"
    own = ["--no-python", "; touch x", "\x1b[2J\nRun it?"]
    folder.mkdir()
    record(run, Command([script, *own], str(folder)))
    text = resume.refusal(run, "--dry-run", code=0)
    assert "\x1b" not in text and r"'\x1b[2J\nRun it?'" in text
    for stdin in (io.StringIO("y\n"), Terminal("\n"), Terminal("no\n"), Terminal("")):
        monkeypatch.setattr(sys, "stdin", stdin)
        resume.refusal(run)
    for answer, options in (("y\n", []), ("", ["--yes"])):
        monkeypatch.setattr(sys, "stdin", Terminal(answer))
        resume(run, *options)
        args, started_in, _ = resume.started()
        assert (args.training_script, args.training_script_args, args.no_python) == (script, own, False)
        assert Path(started_in) == folder.resolve()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (None, "No command is recorded"),
        (Command([], "/"), "No command is recorded"),
        (Command([__file__, "--token", "<redacted>"], "/", redacted=True), "secrets were not recorded"),
        (Command(["--no-python", "true"], "/"), "not how a job records"),
        (Command(["-m", "--no-python", "true"], "/"), "not how a job records"),
        (Command([__file__, "a\0b"], "/"), "not how a job records"),
        (Command([__file__], "/no/such/folder"), "folder /no/such/folder is not on this machine"),
        (Command(["/no/such/train.py"], "/"), "script is not on this machine"),
    ],
)
def test_a_recorded_command_that_cannot_be_trusted_or_run_is_refused(resume, run, command, cause):
    record(run, command)
    assert cause in resume.refusal(run, "--yes")
