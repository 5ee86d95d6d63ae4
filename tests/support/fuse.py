"""Real FUSE mounts whose calls fail on request."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

_PROGRAM = Path(__file__).with_name("fuse_program.py")
_CONDA_LIBRARY = Path(__file__).parents[2] / ".tools/lib/libfuse3.so"


class FuseMount:
    """`point` shows `backing`. Whoever changes `backing` directly is like another client of a file server."""

    def __init__(self, folder, **names):
        self.point, self.backing, self._control = (folder / name for name in ("my mount", "backing", "control"))
        self._names, self._process = names, None
        for one in (self.point, self.backing, self._control):
            one.mkdir(parents=True)

    def __enter__(self):
        self.mount()
        return self

    def __exit__(self, *exception):
        self.unmount()

    def mount(self):
        command = [sys.executable, _PROGRAM, self.backing, self.point, self._control]
        command += [f"{name}={value}" for name, value in self._names.items()]
        library = {"FUSE_LIBRARY_PATH": str(_CONDA_LIBRARY)} if _CONDA_LIBRARY.exists() else {}
        log = self._control / "log"
        with open(log, "w") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, env=library | dict(os.environ))
        while not os.path.ismount(self.point):
            if self._process.poll() is not None:
                pytest.skip(f"FUSE cannot be mounted here: {' '.join(log.read_text().splitlines()[-2:])}")
            time.sleep(0.01)

    def crash(self):
        """The mount stays, and answers ENOTCONN."""
        self._process.kill()
        self._process.wait()

    def unmount(self):
        self.crash()
        helper = shutil.which("fusermount3") or shutil.which("fusermount")
        command = [helper, "-uz"] if helper and os.geteuid() else ["umount", "--lazy"]
        subprocess.run([*command, self.point], capture_output=True)

    def fail(self, call, code, pattern="", *, once=False, after=False):
        """With `after`, the call takes effect all the same."""
        rule = {"code": code, "pattern": pattern, "once": once, "after": after}
        (self._control / "new").write_text(json.dumps(rule))
        (self._control / "new").rename(self._control / call)

    def heal(self, call):
        with contextlib.suppress(FileNotFoundError):
            (self._control / call).unlink()

    def is_armed(self, call):
        return (self._control / call).exists()

    def refuse_overwrites(self):
        (self._control / "no-overwrite").touch()

    def count(self, call):
        return (self._control / "calls").read_text().split().count(call)

    def contents(self):
        return sorted(str(path.relative_to(self.backing)) for path in self.backing.rglob("*"))
