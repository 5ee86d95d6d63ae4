"""Output in a narrow terminal, and into a pipe."""

import io
import os
import subprocess
import sys

import pytest
from torch import nn

from dist_ckpt import Checkpointer
from dist_ckpt.cli import main
from tests.support.commands import dist_ckpt
from tests.support.runs import save_steps


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("words", "sign"), [(["inspect"], "float32"), (["diff", "--step-a=1"], "elem"), (["list"], "=")]
)
def test_long_rows_take_two_lines_in_a_terminal_only(run, monkeypatch, words, sign):
    model = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(4))
    with Checkpointer(run, {"language_model": model}) as ckpt:
        for step in (1, 2):
            for parameter in model.parameters():
                parameter.data += 0.125
            ckpt.save(step, metrics={f"metric_{index}": 1 / 3 for index in range(6)})
    monkeypatch.setenv("COLUMNS", "80")
    piped = dist_ckpt(*words, run).out
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with pytest.raises(SystemExit):
        main([*words, run])
    shown = terminal.getvalue()
    widest = [max(len(line) for line in text.splitlines() if sign in line) for text in (shown, piped)]
    assert widest[0] <= 80 < widest[1]
    assert [word for word in piped.split() if word not in shown and not word.isdigit() and word != "min"] in (
        [],
        ["METRICS"],
    )


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_does_not_read_as_differences(run, flags):
    save_steps(run, [1])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-m", "dist_ckpt", "diff", run, run, *flags]
        ended = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")
