"""A job for torchrun that logs each step, and trains until the file "finish" appears beside its logs."""

import hashlib
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer
from tests.support.training import Trainer, bits

SAVE_EVERY = 5


def digest(trainer):
    return hashlib.sha256(b"".join(map(bits, trainer.model.parameters()))).hexdigest()


def main(folder, workers):
    def log(**entry):
        with (folder / "log.jsonl").open("a") as file:
            file.write(json.dumps({"rank": dist.get_rank(), "size": dist.get_world_size(), **entry}) + "\n")

    dist.init_process_group("gloo")
    trainer = Trainer("ddp", num_workers=workers, persistent_workers=workers > 0)
    on_nodes = {"local_dir": os.environ["LOCAL_DIR"], "local_every_steps": 1} if "LOCAL_DIR" in os.environ else {}
    with Checkpointer(os.environ["DIST_CKPT_RUN"], trainer.state, every_steps=SAVE_EVERY, **on_nodes) as ckpt:
        restored = trainer.resume(ckpt)
        process = {"pid": os.getpid(), "agent": os.getppid(), "node": os.environ.get("NODE_INDEX")}
        log(start=trainer.step, tier=restored and restored.tier, weights=digest(trainer), **process)
        for step in trainer.steps(10**9):
            children = [child.pid for child in multiprocessing.active_children()]
            log(
                step=step,
                batch=trainer.batches[step],
                loss=trainer.losses[step],
                workers=children,
                weights=digest(trainer),
            )
            ckpt.maybe_save(step)
            finish = torch.tensor(int((folder / "finish").exists()))
            dist.all_reduce(finish)
            if finish:
                break
            time.sleep(0.05)
        ckpt.save(trainer.step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
