"""Real signals to `dist-ckpt resume`, with a stand-in for torchrun. tests/launch has them with the real one."""

import os
import signal
import subprocess
import sys

import pytest

from dist_ckpt.launcher.torchrun import Launcher
from dist_ckpt.run.handoff import Handoff

# Reports each signal. A line on stdin ends it, and says whether the job had committed.
STAND_IN = """
import json, os, select, signal, sys
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, lambda number, frame: os.write(1, signal.Signals(number).name.encode() + b"\\n"))
os.write(1, b"ready\\n")
while not select.select([0], [], [], 0.02)[0]:  # a blocking read could sleep through a signal
    pass
if sys.stdin.readline() == "committed\\n":
    open(json.loads(os.environ["DIST_CKPT_RESUME"])["preempted_file"], "w").close()
sys.exit(1)
"""
LAUNCHER = f"""
import signal, sys
from dist_ckpt.cli import main
from dist_ckpt.launcher import torchrun as launch
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, getattr(signal, sys.argv.pop(1)))
launch._TORCHRUN = [sys.executable, "-S", "-c", {STAND_IN!r}]
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


def start(tmp_path, hang_up="SIG_DFL"):
    command = [sys.executable, "-c", LAUNCHER, hang_up, "resume", tmp_path / "run", "--allow-empty", "--json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [*command, "--world-size=1", "--", __file__], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
    )
    assert process.stdout.readline().startswith("{")
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.parametrize(
    ("sent", "passed", "outcome", "code"),
    [
        ("SIGTERM", "SIGTERM", "committed", 75),
        ("SIGHUP", "SIGTERM", "committed", 75),
        ("SIGUSR1", "SIGUSR1", "too late", 128 + signal.SIGUSR1),
        ("SIGINT", "SIGINT", "committed", 130),
    ],
)
def test_signals_are_passed_on_and_decide_the_exit_code(tmp_path, sent, passed, outcome, code):
    with start(tmp_path) as process:
        process.send_signal(getattr(signal, sent))
        assert process.stdout.readline() == f"{passed}\n"
        process.communicate(f"{outcome}\n")
    assert process.returncode == code


def test_nohup_is_obeyed_and_a_save_is_asked_for_once(tmp_path):
    with start(tmp_path, hang_up="SIG_IGN") as process:
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "SIGUSR1\n"
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "SIGINT\n"
        assert process.communicate("\n")[0] == ""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a child when its parent dies")
def test_torchrun_is_stopped_when_the_command_is_killed(tmp_path):
    with start(tmp_path) as process:
        process.kill()
        assert process.stdout.readline() == "SIGTERM\n"


@pytest.fixture
def run_as_torchrun(tmp_path, monkeypatch):
    def run(source):
        (tmp_path / "torch/distributed").mkdir(parents=True)
        (tmp_path / "torch/__init__.py").touch()
        (tmp_path / "torch/distributed/run.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return Launcher().run([], None, Handoff("run", False))

    return run


# Stands in for torch.distributed.run, and ends with one of its exceptions.
FAILING = """
import json, os, types
class SignalException(Exception): pass
class ChildFailedError(Exception):
    def __init__(self, *codes):
        self.failures = {{rank: types.SimpleNamespace(exitcode=code) for rank, code in enumerate(codes)}}
if {committed}:
    open(json.loads(os.environ["DIST_CKPT_RESUME"])["preempted_file"], "w").close()
raise {error}
"""


@pytest.mark.parametrize(
    ("error", "committed", "is_shown"),
    [
        ("SignalException()", True, False),
        ("ChildFailedError(75, -15)", True, False),
        ("ChildFailedError(75, 1)", True, True),
        ("OSError()", True, True),
        ("SignalException()", False, True),
        ("ChildFailedError(75)", False, True),
    ],
)
def test_only_a_clean_preemption_has_no_traceback(run_as_torchrun, capfd, error, committed, is_shown):
    assert run_as_torchrun(FAILING.format(error=error, committed=committed)) == (75 if committed else 1)
    assert ("Traceback" in capfd.readouterr().err) == is_shown


# Handles signals as torch.distributed.run does, and gets a second one while it waits for its workers.
SIGNALLED_TWICE = """
import signal
class SignalException(Exception): pass
def stop(number, frame):
    raise SignalException()
for number in (signal.SIGUSR1, signal.{second}):
    signal.signal(number, stop)
try:
    signal.raise_signal(signal.SIGUSR1)
except SignalException:
    try:
        raise TimeoutError()
    except TimeoutError:
        signal.raise_signal(signal.{second})
    print("waited for the workers")
    raise
"""


@pytest.mark.parametrize(("second", "waits"), [("SIGUSR1", True), ("SIGTERM", True), ("SIGINT", False)])
def test_only_ctrl_c_cuts_short_torchrun_s_wait_for_the_save(run_as_torchrun, capfd, second, waits):
    assert run_as_torchrun(SIGNALLED_TWICE.format(second=second)) == 1
    assert ("waited for the workers" in capfd.readouterr().out) == waits
