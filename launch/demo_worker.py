"""train.py as the demo runs it: every step is recorded, and one rank can be killed in the middle of a save."""

import argparse
import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
import train
from torch.distributed.tensor import DTensor

VICTIM = 1


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)).hexdigest()


def append(path, entry):
    with path.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def recorder(path):
    def observe(step, model, batch, loss):
        weights = [one.full_tensor() if isinstance(one, DTensor) else one for one in model.state_dict().values()]
        entry = {"step": step, "weights": digest(weights)}
        if batch is not None:
            parts = [None] * dist.get_world_size()
            dist.all_gather_object(parts, (batch.cpu(), loss.item()))
            entry["batch"] = digest(part for part, _ in parts)
            entry["loss"] = sum(loss for _, loss in parts) / len(parts)
        if dist.get_rank() == 0:
            append(path, entry)

    return observe


def die_while_saving(step, run, report):
    """SIGKILL this rank once its tensors are written and its receipt is not. A timer could miss so short a save."""

    def on_event(event, arguments):
        if event == "open" and f"rank-{VICTIM:05d}.json" in str(arguments[0]):
            folder = Path(os.fsdecode(arguments[0])).parent
            if folder.parent == run and folder.name.startswith(f"step-{step:08d}-"):
                append(report, {"folder": str(folder), "files": sorted(os.listdir(folder))})
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--record", type=Path, required=True)
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--node", type=Path, action="append", help="for each rank, the folder of its pretended node")
    own, rest = parser.parse_known_args()
    rank = int(os.environ["RANK"])
    if own.node:
        os.environ["GROUP_RANK"] = str(rank)
        rest.append(f"--local-dir={own.node[rank]}")
    if own.kill_at and rank == VICTIM:
        die_while_saving(own.kill_at, Path(os.environ["DIST_CKPT_RUN"]), own.record.with_suffix(".kill"))
    train.train(train.parse_arguments(rest), recorder(own.record))
