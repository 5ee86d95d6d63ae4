"""Starting tests/launch/job.py, and following its log."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 400  # seconds; only a hang uses them up


class Jobs:
    """Ends, on leaving its block, the commands that it started. They stop their own torchrun."""

    def __init__(self, folder):
        self.folder, self._started = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._started:
            process.terminate()
        for process in self._started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()

    def start(self, command, workers, **variables):
        """Output goes to the test's, so pytest shows it on a failure."""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command = [*map(str, command), "-m", "tests.launch.job", str(self.folder), str(workers)]
        self._started.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PATH": path} | variables))
        return self._started[-1]

    def log(self):
        path = self.folder / "log.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def starts(self):
        """The step that each attempt restored, and its size."""
        return [(entry["start"], entry["size"]) for entry in self.log() if "start" in entry and entry["rank"] == 0]

    def last(self, field, rank):
        return next(entry for entry in reversed(self.log()) if field in entry and entry["rank"] == rank)

    def wait_for_training(self, process, size, steps):
        """Until an attempt of this size that begins after this call has trained for so many steps."""
        seen, deadline = len(self.log()), time.monotonic() + PATIENCE
        while True:
            new = [entry for entry in self.log()[seen:] if entry["rank"] == 0 and entry["size"] == size]
            begun = [number for number, entry in enumerate(new) if "start" in entry]
            if begun and len(new) - begun[-1] > steps:
                return
            assert process.poll() is None, f"the job exited with {process.returncode}"
            assert time.monotonic() < deadline, f"no attempt of size {size} trained"
            time.sleep(0.05)

    def finish(self):
        (self.folder / "finish").touch()

    def history(self):
        """Each step's log entries by rank, along the history that survived."""
        steps = {}
        for entry in self.log():
            if "start" in entry:
                # Steps past the restored one were lost. Each rank drops only its own, as another may be ahead.
                for step in [step for step in steps if step > entry["start"]]:
                    kept = {rank: one for rank, one in steps[step].items() if entry["rank"] != rank < entry["size"]}
                    steps[step] = kept
            else:
                ranks = steps.setdefault(entry["step"], {})
                assert entry["rank"] not in ranks, f"step {entry['step']} was trained twice"
                ranks[entry["rank"]] = entry
        return {step: [ranks[rank] for rank in sorted(ranks)] for step, ranks in steps.items() if 0 in ranks}


def send(number, *pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.Signals(number))
