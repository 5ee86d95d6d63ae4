"""Incremental saves of a state of which 1% or everything changes, beside full saves and stock DCP."""

import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from xxhash import xxh3_128_digest

from benchmarks import states, timing
from benchmarks.contenders import Dcp
from dist_ckpt import Checkpointer
from dist_ckpt.state.tensors import memory_of

LAYERS = 47  # 1.5 GB of weights
SAVES = 12


def _fine_tuned():
    """One layer in each of the last two blocks is trained. With their moments they are 1% of the state."""
    model = states.gpt2_model(LAYERS, "fsdp").requires_grad_(False)
    for layer in (model[-2][3], model[-3][3]):
        layer.requires_grad_(True)
    return states.with_moments(model, seed=dist.get_rank())


def _change(tensors):
    """One number in each half of a MiB, which takes no time and is as much to save as a change of all."""
    for tensor in tensors:
        tensor.view(-1)[:: 1 << 17] += 1


def _digests(model, optimizer):
    return sorted(xxh3_128_digest(memory_of(one.view(-1))) for one in states.local_tensors(model, optimizer))


def _disk_bytes(root):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(root).glob("*/rank-*")}.values())


def race(rank, root, repeats):
    """Returns the table, and figures. Every contender keeps all its checkpoints, so no deletion is timed."""
    (model, optimizer), table, figures, events = _fine_tuned(), timing.new_table(), {}, []
    everything = states.local_tensors(model, optimizer)
    trained = [states.local(one).detach() for one in model.parameters() if one.requires_grad]
    trained += everything[len(list(model.parameters())) :]
    sizes = torch.tensor([sum(one.nbytes for one in tensors) for tensors in (everything, trained)])
    dist.all_reduce(sizes)
    state, is_remote = {"model": model, "optimizer": optimizer}, root.startswith("s3://")
    stock = Dcp(f"{root}/dcp", model, optimizer)
    for label in ("1%", "everything")[: 1 if is_remote else 2]:
        everything = states.local_tensors(model, optimizer)
        changing = trained if label == "1%" else everything
        cells = table[f"Save to {'MinIO' if is_remote else 'disk'}, {label} changing"]
        saves = SAVES if label == "1%" and not is_remote else repeats + 3
        with (
            Checkpointer(f"{root}/incremental", state, incremental=True, on_event=events.append) as incremental,
            Checkpointer(f"{root}/full", state) as full,
        ):
            for step in range(1, saves + 1):
                _change(changing)
                seconds = timing.timed(lambda: incremental.save(step))[0]  # noqa: B023
                if not 3 <= step <= repeats + 3:
                    continue
                cells["dist_ckpt, incremental"].append(seconds)
                cells["dist_ckpt"].append(timing.timed(lambda: full.save(step))[0])  # noqa: B023
                cells["DCP"].append(timing.timed(stock.save)[0])
                if label == "1%" and not is_remote:
                    cells["hashing the state"].append(timing.timed(lambda: _digests(model, optimizer))[0])
                timing.remove(stock)
            if label == "1%":
                figures["state, MB"], figures["changed, MB"] = (round(size / 1e6, 1) for size in sizes.tolist())
                figures["written by each save, MB"] = [round(event.written_bytes / 1e6, 1) for event in events]
                if not is_remote:
                    figures[f"disk used by {SAVES}, in full ones"] = round(
                        _disk_bytes(f"{root}/incremental") / events[0].bytes, 2
                    )
            before = _digests(model, optimizer)
            _change(everything)
            incremental.restore()
            assert _digests(model, optimizer) == before
        dist.barrier()
        if rank == 0 and not is_remote:
            for name in ("incremental", "full"):
                shutil.rmtree(f"{root}/{name}")
        dist.barrier()
    return timing.plain(table), figures
