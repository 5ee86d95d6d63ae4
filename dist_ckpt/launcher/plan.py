"""What a resumed job will find: its checkpoint, and what the new size does to its state."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError, some
from dist_ckpt.events import Event
from dist_ckpt.format.stream import POSITIONS, STREAM_TYPE, is_stream_state, passes_in, size_problem, uneven_passes
from dist_ckpt.format.trainer import BATCH, PROGRESS, RANKS, TrainerBatch
from dist_ckpt.run.handoff import Handoff
from dist_ckpt.run.local_history import LocalHistory
from dist_ckpt.run.places import Places, is_same_folder
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import Search
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.contents import object_tree
from dist_ckpt.sources.verify import verify

_LOADER_SIZES = ("length", "global_batch_size", "dp_size")
_LOADER_COUNTS = ("seed", "shuffle", "drop_last", "epoch", "consumed")


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None
    skipped: list[Event]
    handoff: Handoff
    rolls_back: bool  # false also when the run has obeyed this --step already
    nodes_may_be_newer: bool


@dataclass(frozen=True)
class SavedLoaderPosition:
    """Where one ElasticDataLoader goes on."""

    name: str
    epoch: int
    consumed: int
    length: int
    global_batch_size: int


@dataclass(frozen=True)
class SavedStreamPosition:
    """Where one ElasticStream goes on."""

    name: str
    steps: int
    lanes: int
    global_batch_size: int
    passes: list[tuple[int, int]]  # for each source, the fewest and the most that a lane has completed


@dataclass(frozen=True)
class SavedTrainerBatch:
    """The global batch that an attached Trainer keeps, when it cuts the batches itself."""

    name: str
    global_batch_size: int
    per_device: int
    accumulation: list[int]  # for each of the new sizes that can keep it


@dataclass
class SizeCheck:
    """How the saved state suits the new sizes."""

    positions: list[SavedLoaderPosition | SavedStreamPosition | SavedTrainerBatch] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def find_start(run: Run, backup: Run | None, step: int | None, *, again: bool, allow_empty: bool) -> Start:
    """The checkpoint that the job's restore will choose, as far as receipts and file sizes can tell."""
    if run.is_one_checkpoint():
        raise UsageError(f"{run.url} is one checkpoint. Give the run's folder, and choose the checkpoint with --step.")
    places = Places(run, backup)
    if places.backup and is_same_folder(run.store, places.backup.store):
        raise UsageError(f"--backup is {run.url} under another name. A backup must be in another location.")
    after = places.highest_generation() if again else 0
    handoff = Handoff(run.url, False, step=step, after_generation=after, backup=backup.url if backup else None)
    pending = handoff.pending_step([place.view() for place in places.runs])
    search = Search(places, "latest" if pending is None else pending)
    while (checkpoint := search.next()) and (damage := verify(checkpoint, read_data=False)):
        search.reject(CorruptCheckpointError(str(damage[0])))
    local = None if again else LocalHistory.read(run.store)
    on_nodes = local is not None and local.is_here
    if checkpoint is None:
        try:
            places.require_new()
        except CorruptCheckpointError as error:
            advice = (
                "`dist-ckpt resume` cannot see that option, so start that one job with torchrun itself: "
                f"`DIST_CKPT_RUN={shlex.quote(run.url)} torchrun ...`. After its first save, resume works again."
            )
            raise CorruptCheckpointError(f"{error} {advice}") from None
        if step is not None or not (allow_empty or on_nodes):
            hint = "." if step is not None else ", or pass --allow-empty to start a new run there."
            raise CheckpointNotFoundError(f"There is no checkpoint in {run.url}. Check the location{hint}")
        return Start(None, [], handoff, False, on_nodes)
    return Start(checkpoint, search.skipped, handoff.expecting(checkpoint.summary), pending is not None, on_nodes)


def check_sizes(checkpoint: Checkpoint, sizes: list[int]) -> SizeCheck:
    check, objects, old = SizeCheck(), checkpoint.contents.objects, checkpoint.summary.world_size
    for key, entry in objects.items():
        if entry.kind == "data":
            (_check_stream if entry.type == STREAM_TYPE else _check_loader)(checkpoint, key, sizes, check)
    private = [key for key, entry in objects.items() if entry.private]
    if {BATCH, RANKS} <= objects.keys() and (batch := TrainerBatch.parse(checkpoint.value(BATCH))):
        private = [key for key in private if key not in (PROGRESS, RANKS)]  # attach has rules for them
        if batch.data != "elastic":
            check = _check_trainer(batch, sizes, check)
    if private and sizes != [old]:
        check.warnings.append(
            f"{some(private)}: per-rank state. At another size than {old} the job refuses it, unless the script "
            "gives a rule with PerRank(..., on_resize=...)."
        )
    return check


def _check_trainer(batch: TrainerBatch, sizes: list[int], of_loader: SizeCheck) -> SizeCheck:
    """The loader that `attach` builds takes any size that the Trainer does, so only its position counts."""
    total, per_device = batch.global_batch_size, batch.per_device
    accumulation = [total // per_device // size for size in sizes if not batch.problem(size, per_device)]
    check = SizeCheck([*of_loader.positions, SavedTrainerBatch(PROGRESS, total, per_device, accumulation)])
    _check_fit(PROGRESS, 1, sizes, lambda size: batch.problem(size, per_device), check)
    return check


def _check_loader(checkpoint: Checkpoint, key: str, sizes: list[int], check: SizeCheck) -> None:
    from dist_ckpt.data.order import Order  # it imports NumPy, which the other commands must not wait for

    state, old = checkpoint.value(key), checkpoint.summary.world_size
    if not (
        isinstance(state, dict)
        and all(isinstance(state.get(name), int) for name in _LOADER_SIZES + _LOADER_COUNTS)
        and all(state[name] > 0 for name in _LOADER_SIZES)
    ):
        check.warnings.append(f"{key} is not the state of an ElasticDataLoader, so its size is not checked.")
        return
    order = Order(**{part.name: state[part.name] for part in dataclasses.fields(Order)})
    check.positions.append(
        SavedLoaderPosition(key, state["epoch"], state["consumed"], order.length, order.global_batch_size)
    )
    _check_fit(key, old // state["dp_size"], sizes, lambda size: order.problem(size, state["consumed"]), check)


def _check_stream(checkpoint: Checkpoint, key: str, sizes: list[int], check: SizeCheck) -> None:
    state = object_tree(checkpoint, key)
    passes = passes_in(state[POSITIONS]) if is_stream_state(state) else None
    if not passes or len(passes) != state["lanes"]:
        check.warnings.append(f"{key} is not the whole state of an ElasticStream, so its size is not checked.")
        return
    spans = [(min(counts), max(counts)) for counts in zip(*passes, strict=False)]
    check.positions.append(SavedStreamPosition(key, state["steps"], state["lanes"], state["global_batch_size"], spans))
    if warning := uneven_passes(passes):
        check.warnings.append(f"{key}: {warning}")
    peers = checkpoint.summary.world_size // state["dp_size"]
    _check_fit(key, peers, sizes, lambda size: size_problem(state["lanes"], size), check)


def _check_fit(
    key: str, peers: int, sizes: list[int], problem_of: Callable[[int], str | None], check: SizeCheck
) -> None:
    """`peers` ranks read the same data. `problem_of` takes a data-parallel size."""
    peers = max(1, peers)
    problems = {
        size: f"{size} ranks do not form such groups." if size % peers else problem_of(size // peers) for size in sizes
    }
    unfit = [size for size in sizes if problems[size]]
    if not unfit:
        return
    problem = problems[unfit[-1]]
    if peers > 1:  # only the script knows how it will group the new ranks
        check.warnings.append(
            f"{key} was read by groups of {peers} ranks. If it still is, the job fails at world size "
            f"{some(unfit)}. {problem}"
        )
    elif unfit == sizes:
        check.refusals.append(f"{key}: {problem}")
    else:
        check.warnings.append(f"{key}: the job fails whenever its world size is {some(unfit)}. {problem}")
