"""Train on 3 CPU ranks, kill one during a save, resume in two ways, and compare with a run that was left alone.

Each rank stands for a node. One job resumes from the run's folder, and one from the two nodes that are left.
Options go to train.py: try --parallel ddp.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, SAVE_EVERY, KILL_AT = 24, 8, 16
RESUMED_AT = KILL_AT - SAVE_EVERY
WORKER = Path(__file__).resolve().with_name("demo_worker.py")
# gloo on the CPU works everywhere, and its sums are reproducible.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def start(run, ranks, *, fresh=False, kill=False, nodes=()):
    """One `dist-ckpt resume`. Returns what was recorded, by step."""
    record, log = (run.with_name(f"{run.name}-{'first' if fresh else 'resumed'}.{end}") for end in ("jsonl", "log"))
    command = [sys.executable, "-m", "dist_ckpt", "resume", run, f"--world-size={ranks}", *["--allow-empty"] * fresh]
    command += ["--", WORKER, *sys.argv[1:], f"--record={record}", f"--steps={STEPS}", f"--save-every={SAVE_EVERY}"]
    command += [f"--kill-at={KILL_AT}"] * kill + [f"--node={node}" for node in nodes]
    with log.open("w") as output:
        code = subprocess.call(command, env=os.environ | ENVIRONMENT, stdout=output, stderr=subprocess.STDOUT)
    if kill and record.with_suffix(".kill").exists():
        report = json.loads(record.with_suffix(".kill").read_text())
        folder = Path(report["folder"])
        print(f"   rank 1 died while {folder.name} held {len(report['files'])} files and no manifest")
        if code == 0 or "manifest.json" in report["files"] or (folder / "manifest.json").exists():
            sys.exit(f"FAILED: the interrupted save counts as a checkpoint. See {run.parent}.")
    elif kill or code != 0:
        sys.exit(f"{log.read_text(errors='replace')[-6000:]}\nFAILED: the job exited with {code}. See {log}.")
    for line in log.read_text(errors="replace").splitlines():
        if not fresh and line.startswith(("checkpoint ", "world size ", "RNG ", "data ", "nodes ")):
            print("  ", line.replace(f"{run}/", ""))
    return {entry["step"]: entry for entry in map(json.loads, record.read_text().splitlines())}


def checks(whole, same, smaller):
    """Each claim, and whether it holds."""
    after, from_peer = range(RESUMED_AT + 1, STEPS + 1), min(smaller)

    def agree(other, field, steps):
        return all(step in other and other[step].get(field) == whole[step][field] for step in steps)

    return {
        f"on 3 ranks, the job resumed from step {RESUMED_AT}, the run's last commit": min(same) == RESUMED_AT,
        "on 3 ranks, every loss, weight and batch is bit-identical": all(
            agree(same, field, after) for field in ("loss", "weights", "batch")
        ),
        f"with a node lost, the job resumed from step {from_peer}, from its peer": from_peer >= KILL_AT - 1,
        "on those 2 ranks, the restored weights are bit-identical": agree(smaller, "weights", [from_peer]),
        "on those 2 ranks, every step has the same global batch": agree(
            smaller, "batch", range(from_peer + 1, STEPS + 1)
        ),
    }


def show_losses(columns):
    print("\nstep" + "".join(f"{name:>16}" for name in columns))
    for step in range(1, STEPS + 1):
        losses = [records.get(step, {}).get("loss") for records in columns.values()]
        print((f"{step:4}" + "".join(" " * 16 if loss is None else f"{loss:16.9f}" for loss in losses)).rstrip())
    print("Two ranks draw other dropout masks than three, so their losses are close and not equal.\n")


def main():
    sys.stdout.reconfigure(line_buffering=True)
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="dist-ckpt-demo-"))
    print(f"1. Training a small GPT on 3 ranks for {STEPS} steps, undisturbed")
    whole = start(folder / "whole", 3, fresh=True)
    print(f"2. Training it again, saving each step on its 3 nodes, with a SIGKILL during the save of step {KILL_AT}")
    first, lost, last = nodes = [folder / f"node-{number}" for number in range(3)]
    killed = start(folder / "run", 3, fresh=True, kill=True, nodes=nodes)
    shutil.copytree(folder / "run", folder / "copy")
    print("3. Resuming a copy of the run on 3 ranks, without the nodes")
    same = start(folder / "copy", 3)
    print("4. Deleting the second node's folder, and resuming on the other 2 nodes")
    shutil.rmtree(lost)
    smaller = start(folder / "run", 2, nodes=[first, last])

    show_losses({"uninterrupted": whole, "killed": killed, "resumed on 3": same, "a node lost": smaller})
    results = checks(whole, same, smaller)
    for claim, holds in results.items():
        print(f"{'ok' if holds else 'FAILED':7}{claim}")
    if not all(results.values()):
        sys.exit(f"The demo failed. Its runs and logs are in {folder}.")
    shutil.rmtree(folder)
    print(f"The demo passed in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
