"""Comparing what the objects report after a restore with what is stored."""

from __future__ import annotations

from dist_ckpt.dcp.reader import read_tensors
from dist_ckpt.errors import CheckpointError, some
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.growing import corner_reads
from dist_ckpt.state.reads import Action, ShardRead
from dist_ckpt.state.source import Source


def read_back(source: Source, now: Capture) -> None:
    held = {key: tensor.shard for key, tensor in now.tensors.items() if not source.is_settled(key)}
    subclasses = {key: parts for key, parts in source.subclasses.asked.items() if key in held}
    inner = {part.stored.key for parts in subclasses.values() for part in parts.values()}
    asked = {read.stored.key: read.stored for read in (*source.new_reads, *source.live_reads)}
    whole = asked.keys() - inner - source.grown
    reads = [ShardRead(asked[key], shard) for key, shard in held.items() if key in whole]
    wrong = [read.stored.key for read in reads if read.stored.shape != read.shard.shape]
    reads += [read for key in source.grown & asked.keys() & held.keys() for read in corner_reads(asked[key], held[key])]
    for key, parts in subclasses.items():
        tensors = now.inner_tensors.get(key, {})
        for name, part in parts.items():
            if part.stored.key == key:  # a body, which the object may as well have copied into a plain tensor
                reads.append(ShardRead(part.stored, held[key]))
                wrong += [key] if held[key].shape != part.stored.shape else []
            elif name in tensors and tuple(tensors[name].shape) == part.local_shape:
                reads.append(part.read_into(tensors[name]))
            elif key not in inner:  # what lies beside a body is a cache, which its class may drop
                wrong.append(key)
    if wrong:
        raise CheckpointError(f"{some(dict.fromkeys(wrong))} does not have the stored shape after the restore.")
    read_tensors(source.checkpoint, [read._replace(action=Action.COMPARE) for read in reads])
    if broken := list(source.arrangement.broken({key: shard.local for key, shard in held.items()})):
        raise CheckpointError(
            f"{some(broken)} does not have the stored strides or shared memory after the restore. Have "
            "load_state_dict keep the tensors that it is given, or copy them into its own."
        )
