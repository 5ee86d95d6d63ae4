"""Runs `dist-ckpt` in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

import pytest

from dist_ckpt.cli import main


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def dist_ckpt(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(word) for word in words])
    return Ran(ended.value.code, out.getvalue(), err.getvalue())
