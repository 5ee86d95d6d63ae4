"""What real ranks send each other in a step, a save and a restore, and what follows from that for 1,024 ranks."""

import collections

import torch

from dist_ckpt import Checkpointer
from dist_ckpt.transfer.links import Links
from dist_ckpt.transfer.rank_tree import family
from tests.support.ranks import RankGroup
from tests.support.wire import Wire

SIZES, PROJECTED = (2, 4, 8, 16, 32), 1024
STEPS = 20
HOP_SECONDS, BYTES_PER_SECOND = 0.001, 1e9  # the projection assumes these


def _count_passes():
    """On rank zero, each receive ends a pass up the tree, and each send begins one down."""
    counts, send, receive = collections.Counter(), Links.send, Links.receive

    def counted_send(links, peers, message):
        counts.update({"passes": 1, "bytes down": len(message)})
        send(links, peers, message)

    def counted_receive(links, peers, needed):
        messages = receive(links, peers, needed)
        counts.update({"passes": 1, "bytes up": sum(map(len, messages))})
        return messages

    Links.send, Links.receive = counted_send, counted_receive
    return counts


def _on_rank(rank, root):
    """The state is 1,000 small replicated tensors. Each rank sends a digest of each."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(125)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.manual_seed(rank)
    wire, counts, costs = Wire(), _count_passes(), {}

    def record(name, call, *arguments, times=1):
        counts.clear()
        segments, _ = wire.cost(call, *arguments)
        costs[name] = {key: round(value / times) for key, value in {"segments": segments, **counts}.items()}

    def steps():
        for step in range(3, 3 + STEPS):
            ckpt.maybe_save(step)
        ckpt._group.settle()

    with Checkpointer(root, {"model": model, "optimizer": optimizer}) as ckpt:
        record("first save", ckpt.save, 1)
        record("save", ckpt.save, 2)
        record("step", steps, times=STEPS)
        record("restore", ckpt.restore)
        return costs, len(wire.opened())


def _run(root, size):
    with RankGroup(size, _on_rank, root, group_timeout=600) as group:
        costs, descriptors = zip(*group.results(timeout=3600), strict=True)
    # Segments and descriptors are those of the rank with the most, and the rest is rank zero's.
    calls = {call: cost | {"segments": max(one[call]["segments"] for one in costs)} for call, cost in costs[0].items()}
    return calls | {"descriptors": max(descriptors)}


def _depth(rank, size):
    return sum(1 + _depth(parent, size) for parent in family(rank, size)[0])


def _project(smaller, larger):
    """The passes stay as they are, and the bytes go on along the line through the two largest runs."""
    depth = max(_depth(rank, PROJECTED) for rank in range(PROJECTED))
    fan_out, reach = len(family(0, PROJECTED)[1]), (PROJECTED - SIZES[-1]) / (SIZES[-1] - SIZES[-2])
    projection = {}
    for call in ("step", "first save", "save", "restore"):
        up, down = (
            round(larger[call][key] + reach * max(0, larger[call][key] - smaller[call][key]))
            for key in ("bytes up", "bytes down")
        )
        hops = larger[call]["passes"] * depth
        moved = up * fan_out / (fan_out - 1) + down * fan_out * depth  # one level after the other
        seconds = round(hops * HOP_SECONDS + moved / BYTES_PER_SECOND, 3)
        projection[call] = {"hops": hops, "bytes up": up, "bytes down": down, "seconds": seconds}
    return projection


def measure(root):
    runs = {size: _run(f"{root}/{size}", size) for size in SIZES}
    return runs | {f"{PROJECTED}, projected and not run": _project(runs[SIZES[-2]], runs[SIZES[-1]])}
