"""launch/finetune.py as a user runs it: killed, resumed at another size, exported and loaded."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from dist_ckpt import CheckpointNotFoundError, ElasticStream, open_run
from tests.launch.watching import PATIENCE, ROOT
from tests.support.commands import dist_ckpt

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers", "5.27")

MODEL = "distilbert/distilgpt2"
SENTENCE = "The purple teapot of Zembla sings to seven patient herons."


def committed(run):
    with contextlib.suppress(CheckpointNotFoundError):
        return open_run(run).steps
    return []


def descendants(pid):
    listed = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    pairs, found = [tuple(map(int, line.split())) for line in listed.splitlines()], [pid]
    for parent in found:
        found += [child for child, its_parent in pairs if its_parent == parent]
    return found


@pytest.mark.parametrize(
    ("words", "message"), [(["--text", "none.jsonl"], "no file"), (["--text", __file__], ".jsonl")]
)
def test_text_that_cannot_be_read_is_refused(words, message, capsys):
    from launch import finetune

    with pytest.raises(SystemExit):
        finetune.parse_arguments(["--location", "run", *words])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_default_text_fills_every_lane():
    from launch import finetune

    args = finetune.parse_arguments(["--location", "run"])
    stream = ElasticStream(
        finetune.open_text(args), args.batch, transform=lambda item: [*item["text"].encode()], pack_to=32
    )
    rows = next(iter(stream))
    assert rows.shape == (args.batch, 32) and len(rows.unique(dim=0)) > args.batch / 2  # a few paragraphs begin alike


@pytest.mark.slow
def test_it_is_killed_resumed_at_another_size_exported_and_loaded(run, tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    text = tmp_path / "my corpus [1].jsonl"
    text.write_text((json.dumps({"text": SENTENCE}) + "\n") * 200)
    script = [ROOT / "launch/finetune.py", "--text", text, "--steps=8", "--save-every=3", "--log-every=1"]
    script += ["--batch=2", "--micro-batch=1", "--context=32", "--learning-rate=0.01"]
    resume = [sys.executable, "-m", "dist_ckpt", "resume", run]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}}

    with subprocess.Popen([*resume, "--world-size=1", "--allow-empty", "--", *script], **options) as job:
        try:
            deadline = time.monotonic() + PATIENCE
            while not committed(run):
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            for pid in reversed(descendants(job.pid)) if job.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    saved = open_run(run)["latest"]
    assert saved.step in (3, 6)
    logs = saved["trainer"]["log_history"]

    refused = dist_ckpt("resume", run, "--world-size=3", "--yes")
    assert refused.code != 0 and "lanes" in refused.err
    subprocess.run([*resume, "--world-size=2", "--yes"], check=True, timeout=PATIENCE, **options)
    last = open_run(run)["latest"]
    assert (last.step, last.world_size, last["data"]["steps"]) == (8, 2, 8)
    all_logs = last["trainer"]["log_history"]
    assert all_logs[: saved.step] == logs and [log["step"] for log in all_logs] == list(range(1, 9))

    assert dist_ckpt("export", run, tmp_path / "adapter", "--format=hf").code == 0
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for name, weight in tuned.state_dict().items():
        assert "lora_" not in name or torch.equal(weight, last[f"model/{name}"])
    tokens = tokenizer(SENTENCE, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        assert tuned(tokens, labels=tokens).loss < 0.9 * base(tokens, labels=tokens).loss
