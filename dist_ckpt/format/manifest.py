"""The manifest: a checkpoint exists once this file does."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

import msgspec

from dist_ckpt.errors import CorruptCheckpointError
from dist_ckpt.format import tree
from dist_ckpt.format.document import unseal
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import MAX_CHUNKS, Layout
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.format.tree import Tree

MAX_WORLD_SIZE = 2**17
MAX_CHUNKS_IN_ALL_LAYOUTS = 64 * MAX_CHUNKS

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Metric = float | int | str | bool | None

# For each generation that a checkpoint descends from, the last attempt that it descends from.
Lineage = tuple[tuple[Count, Count], ...]
# A generation, its last attempt that counts, and its job's tag.
Stretch = tuple[Count, Count, str]


def job_tag(job_id: str) -> str:
    return job_id[:12]


class Ancestry(msgspec.Struct, frozen=True, omit_defaults=True):
    """What tells two histories apart when they are in two stores."""

    jobs: tuple[str, ...] = ()  # the tag of each generation in the lineage
    superseded: tuple[Stretch, ...] = ()  # what this history has seen, and does not descend from
    contenders: tuple[Stretch, ...] = ()  # single checkpoints among those that may still be its best
    forks: tuple[tuple[int, str], ...] = ()  # a name for each time that it went back to a step on purpose


class BestRule(msgspec.Struct, frozen=True):
    metric: str
    mode: Literal["min", "max"]
    keep: Annotated[int, msgspec.Meta(ge=1)]

    def loss(self, value: object) -> float | None:
        """`value` as a number where lower is better, or None if it cannot compete."""
        if not isinstance(value, int | float) or not math.isfinite(value):
            return None
        return value if self.mode == "min" else -value


class _NonFinite(msgspec.Struct, tag_field=tree.TAG, tag="float"):
    bits: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]


class Summary(msgspec.Struct, frozen=True):
    """What listing and retention need."""

    step: Count
    generation: Count
    attempt: Count
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORLD_SIZE)]
    run_id: str
    job_id: str
    created: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    bytes: Count
    lineage: Lineage = ()
    rollback: Count | None = None  # the last `resume --step` that this history has obeyed
    stored_metrics: dict[str, Metric | _NonFinite] = msgspec.field(default_factory=dict, name="metrics")
    best_rule: BestRule | None = None
    best_value: float | None = None
    best_folder: str | None = None
    ancestry: Ancestry | None = None
    cloned: Count | None = None  # how many of its bytes an incremental save did not write

    @property
    def id(self) -> CheckpointId:
        return CheckpointId(self.generation, self.attempt, self.step)

    @property
    def job(self) -> str:
        return job_tag(self.job_id)

    @property
    def written(self) -> int:
        return self.bytes - (self.cloned or 0)

    @property
    def metrics(self) -> dict[str, Metric]:
        return {
            name: tree.decode_float({"bits": value.bits}) if isinstance(value, _NonFinite) else value
            for name, value in self.stored_metrics.items()
        }


def store_metrics(metrics: dict[str, Metric]) -> dict[str, Metric | _NonFinite]:
    return {
        name: _NonFinite(tree.encode_float(value)["bits"])
        if isinstance(value, float) and not math.isfinite(value)
        else value
        for name, value in metrics.items()
    }


class ObjectEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One named object of the state."""

    kind: str
    type: str = ""  # set where another class could not use this state
    private: bool = False  # declared as PerRank
    holds: tuple[tuple[str, str, str], ...] = ()  # the kind, attribute path and class of what a wrapper saved


class TensorEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    layout: Count


class Command(msgspec.Struct, frozen=True):
    """How the job was started: what follows torchrun's own options."""

    arguments: list[str]
    folder: str
    redacted: bool = False


class Provenance(msgspec.Struct, frozen=True):
    versions: dict[str, str] = {}
    git_commit: str | None = None
    git_dirty: bool | None = None
    command: Command | None = None


class Contents(msgspec.Struct):
    """What is stored, and where."""

    objects: dict[str, ObjectEntry] = {}
    layouts: list[Layout] = []
    tensors: dict[str, TensorEntry] = {}
    values: dict[str, Tree] = {}
    # What differs between ranks stands in the receipts. Each key points to an entry of `sources`, which gives for
    # every rank the rank whose receipt has its copy, or -1.
    per_rank_tensors: dict[str, Count] = {}
    per_rank_values: dict[str, Count] = {}
    sources: list[list[int]] = []


class Manifest(msgspec.Struct):
    summary: Summary
    contents: Contents
    receipts: list[str]  # each rank's receipt's checksum
    config: dict[str, Any] | None = None
    provenance: Provenance = Provenance()


class _Head(msgspec.Struct):
    summary: Summary


def parse_summary(data: bytes, where: str) -> Summary:
    return unseal(data, _Head, where, before=b',"contents":').summary


def parse_manifest(data: bytes, where: str) -> Manifest:
    manifest = unseal(data, Manifest, where)
    try:
        _check(manifest)
    except ValueError as error:
        raise CorruptCheckpointError(f"{where} is malformed: {error}.") from None
    return manifest


def _check(manifest: Manifest) -> None:
    world_size, contents = manifest.summary.world_size, manifest.contents
    if len(manifest.receipts) != world_size:
        raise ValueError(f"it lists {len(manifest.receipts)} receipts for {world_size} ranks")
    for number, layout in enumerate(contents.layouts):
        if problem := layout.problem(world_size):
            user = next((key for key, entry in contents.tensors.items() if entry.layout == number), number)
            raise ValueError(f"the layout of {user!r} has {problem}")
    if sum(layout.chunk_count for layout in contents.layouts) > MAX_CHUNKS_IN_ALL_LAYOUTS:
        raise ValueError(f"its layouts have more than {MAX_CHUNKS_IN_ALL_LAYOUTS} chunks")
    elements = [math.prod(layout.shape) for layout in contents.layouts]
    total = 0
    for key, entry in contents.tensors.items():
        if entry.dtype not in ITEM_SIZES or entry.layout >= len(elements):
            raise ValueError(f"tensor {key!r} has an unknown dtype or layout")
        total += elements[entry.layout] * ITEM_SIZES[entry.dtype]
    if total > manifest.summary.bytes:
        raise ValueError(f"its tensors have an absurd size: {total} bytes in a checkpoint of {manifest.summary.bytes}")
    for sources in contents.sources:
        if len(sources) != world_size or min(sources) < -1 or not 0 <= max(sources) < world_size:
            raise ValueError("a per-rank entry points outside the world")
    for key, number in (*contents.per_rank_tensors.items(), *contents.per_rank_values.items()):
        if number >= len(contents.sources):
            raise ValueError(f"{key!r} points to no list of ranks")
    for node in tree.tensor_nodes(list(contents.values.values())):
        if node["key"] not in contents.tensors and node["key"] not in contents.per_rank_tensors:
            raise ValueError(f"a value refers to the missing tensor {node['key']!r}")
    for key, one in contents.objects.items():
        if one.kind == "data" and not isinstance(contents.values.get(key, {}), dict):
            raise ValueError(f"{key!r} is no data position")
    for name, setting in (manifest.config or {}).items():
        if isinstance(setting, dict | list) and setting:
            raise ValueError(f"the config entry {name!r} is nested")
