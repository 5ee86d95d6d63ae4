"""Writes `format-1-local`: a run, and the folders of the three nodes of its second job, which is two steps ahead of it.

    python -m tests.frozen.local_job

A claim names its run's location, so the run is written under a fixed name and `relocate` puts another there. An
existing folder is never rewritten.
"""

import tests.support.environment  # noqa: F401  # isort: skip

import json
from pathlib import Path

import torch

from dist_ckpt.format.claim import LocalUse
from dist_ckpt.format.document import seal
from dist_ckpt.protocol import coordinator
from dist_ckpt.run import local_history
from tests.frozen import provenance
from tests.local.support import Cluster, NodeJob

NAME, LOCATION = "format-1-local", "/runs/frozen"


def relocate(run):
    """Only the location changes, and not how the claims are written."""
    for path in Path(run, "generations").iterdir():
        claim = json.loads(path.read_text().replace(json.dumps(LOCATION), json.dumps(str(run))))
        path.write_bytes(seal({name: value for name, value in claim.items() if name not in ("version", "checksum")}))


if __name__ == "__main__":
    folder = Path(__file__).parent / NAME
    folder.mkdir()
    provenance.store_none()
    coordinator.LocalUse = lambda location, after: LocalUse(LOCATION, after)
    local_history.is_same_location = lambda *locations: True
    cluster = Cluster(folder, folder / "run")

    def train(local_dir, until):
        torch.manual_seed(0)  # the same on all ranks, so that the generators are stored once
        with NodeJob(cluster.location, local_dir, every_steps=2 if until == 3 else None, local_every_steps=1) as job:
            job.resume()
            job.train(until)

    for last in (3, 4):
        cluster.run("abc", lambda local_dir, last=last: train(local_dir, last))
