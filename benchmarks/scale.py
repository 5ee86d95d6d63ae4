"""A simulation of large jobs in one process: real planning, commit and restore planning, without tensor data."""

import os
import pickle
import statistics
import subprocess
import sys
import time

import torch

from dist_ckpt import Checkpointer
from dist_ckpt.dcp.reader import ReadPlanner
from dist_ckpt.events import Reporter
from dist_ckpt.format.layout import Box
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.names import receipt_name, shard_name
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.run.commit import ShardReport
from dist_ckpt.run.retention import Keep
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.state.capture import Capture, LiveTensor, Role
from dist_ckpt.state.reads import ShardRead
from dist_ckpt.state.sharding import LocalShard, ShardBox
from dist_ckpt.storage import open_store
from dist_ckpt.transfer.plan import Outline, WritePlan

TENSORS = 1000
SHAPES = [(4096 + 64 * number, 64) for number in range(20)]
STREAMS = ["%rng/python", "%rng/numpy", "%rng/torch"]


def _shard(shape, rank, world_size):
    rows = -(-shape[0] // world_size)
    start, stop = min(rank * rows, shape[0]), min((rank + 1) * rows, shape[0])
    sizes = (stop - start, shape[1])
    boxes = (ShardBox(Box((start, 0), sizes), Box.whole(sizes)),) if start < stop else ()
    return LocalShard(torch.empty(sizes, device="meta"), shape, boxes)


def _capture(rank, world_size):
    """1,000 tensors sharded by rows, a replicated value for each, and random streams that differ by rank."""
    capture = Capture()
    capture.objects["model"] = ObjectEntry("module")
    shards = [LiveTensor(Role.SHARED, "float32", _shard(shape, rank, world_size)) for shape in SHAPES]
    for number in range(TENSORS):
        key = f"model/layers.{number}.weight"
        capture.tensors[key] = shards[number % len(SHAPES)]
        capture.add_tree(
            f"optimizer/state/{key}", {"state": {"exp_avg": {"$": "tensor", "key": key}}, "dtype": "float32"}
        )
    for key in STREAMS:
        capture.add_tree(key, rank)
    return capture


def _stand_in_for_shard(folder, found, rank, size):
    files = {receipt_name(rank): 0, shard_name(rank, 0): size}
    os.makedirs(folder, exist_ok=True)
    for name, length in files.items():
        with open(f"{folder}/{name}", "wb") as file:
            file.truncate(length)
    return ShardReport(found, "0" * 16, files, size, {})


def simulate(root, world_size, repeats):
    outlines = [Outline.of(_capture(rank, world_size)) for rank in range(world_size)]
    started = time.perf_counter()
    plan = WritePlan(outlines)
    planning = time.perf_counter() - started
    digests = [bytes(8 * TENSORS) + rank.to_bytes(8, "little") * len(STREAMS) for rank in range(world_size)]
    shared = {key: value.tree for key, value in _capture(0, world_size).values.items() if key not in STREAMS}
    coordinator, times = Coordinator(Settings(open_store(root), Keep(last=1)), Reporter()), []
    for step in range(repeats + 1):
        started = time.perf_counter()
        division = plan.divide([pickle.loads(pickle.dumps(digest)) for digest in digests])
        attempt = coordinator.begin(step)
        found, planned = attempt.id, division.planned_bytes
        deciding = time.perf_counter() - started
        reports = [_stand_in_for_shard(f"{root}/{found.folder}", found, *each) for each in enumerate(planned)]
        started = time.perf_counter()
        reports = [pickle.loads(pickle.dumps(report)) for report in reports]
        coordinator.commit(attempt, plan.contents(division, [shared]), reports, planned)
        coordinator.housekeeper.tidy()
        times.append(deciding + time.perf_counter() - started)
    smaller = world_size * 3 // 4
    capture, started = _capture(smaller // 2, smaller), time.perf_counter()
    checkpoint = Checkpoint(open_store(f"{root}/{found.folder}"))
    reads = [ShardRead(checkpoint.tensor(key), tensor.shard) for key, tensor in capture.tensors.items()]
    planner = ReadPlanner()
    planner.set_up_planner({"reads": reads})
    items = planner.create_local_plan().items
    receipts = {reads[item.dest_index.index].stored.owners[item.storage_index.index] for item in items}
    return {
        "manifest, MB": round(len(checkpoint.manifest_bytes) / 1e6, 2),
        "first plan, s": round(planning, 2),
        "repeated save, s": round(statistics.median(times[1:]), 2),
        "restore plan at 3/4 size, s": round(time.perf_counter() - started, 2),
        "receipts that its chunks are in": len(receipts),
    }


def listing(root, repeats):
    """`dist-ckpt list` on 1,000 checkpoints whose manifests name as many tensors as GPT-2 small's."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(74)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with Checkpointer(root, {"model": model, "optimizer": optimizer}) as ckpt:
        for step in range(1000):
            ckpt.save(step, metrics={"loss": 1 / (step + 1)})
    times, command = [], [sys.executable, "-m", "dist_ckpt", "list", root]
    installed = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    for _ in range(repeats + 1):
        started = time.perf_counter()
        subprocess.run(command, env=installed, check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return {"seconds": round(statistics.median(times[1:]), 2)}
