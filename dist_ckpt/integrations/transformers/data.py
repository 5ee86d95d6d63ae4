"""Chooses the feed for a Trainer's data, with the global batch that the run has had so far."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler, default_collate
from transformers import DataCollatorWithPadding, default_data_collator
from transformers.trainer_pt_utils import LengthGroupedSampler

from dist_ckpt.data.loader import ElasticDataLoader
from dist_ckpt.data.stream.stream import ElasticStream
from dist_ckpt.errors import StateMismatchError, UnsupportedStateError, UsageError
from dist_ckpt.events import log
from dist_ckpt.format.trainer import TrainerBatch
from dist_ckpt.integrations.transformers import internals
from dist_ckpt.integrations.transformers.feeds import ElasticFeed, Feed, IterableFeed, OtherFeed
from dist_ckpt.integrations.transformers.shares import AnyTailLoader
from dist_ckpt.state.loaders.kinds import parts_of
from dist_ckpt.state.stateful import DataPosition

_ELASTIC = (ElasticDataLoader, ElasticStream)
_Collator = Callable[[list[Any]], Any]


def open_feed(trainer: Any, own_loader: Callable[[], Any], saved: TrainerBatch | None) -> tuple[Feed, TrainerBatch]:
    """Also sets the Trainer's accumulation. `own_loader` builds the loader that it would use without `attach`."""
    args = trainer.args
    feed, batch = _choose(trainer, own_loader, saved)
    if feed.accumulation != args.gradient_accumulation_steps:
        is_expected = batch.data == "elastic" and args.gradient_accumulation_steps == 1
        if args.process_index == 0 and not is_expected:
            log.warning(
                "gradient_accumulation_steps is now %d in place of %d, which keeps the global batch at %d.",
                *(feed.accumulation, args.gradient_accumulation_steps, batch.global_batch_size),
            )
        args.gradient_accumulation_steps = feed.accumulation
    return feed, batch


def _choose(trainer: Any, own_loader: Callable[[], Any], saved: TrainerBatch | None) -> tuple[Feed, TrainerBatch]:
    args, dataset = trainer.args, trainer.train_dataset
    if isinstance(dataset, _ELASTIC) and not internals.builds_own_loader(trainer, own_loader):
        _lend_collator(trainer, dataset, internals.collator_without_unused_columns(trainer))
        return _elastic(trainer, dataset, saved)
    if dataset is None or internals.builds_own_loader(trainer, own_loader):
        if not isinstance(loader := own_loader(), _ELASTIC):
            return _other(trainer, loader, saved)
        _lend_collator(trainer, loader, default_collate)
        return _elastic(trainer, loader, saved)
    if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
        dataset, collate = internals.without_unused_columns(trainer, dataset), trainer.data_collator
    else:
        collate = internals.collator_without_unused_columns(trainer)
    workers = {
        "num_workers": args.dataloader_num_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": args.dataloader_multiprocessing_context,
    }
    if isinstance(dataset, IterableDataset):
        batch = _kept_batch("iterable", trainer, saved)
        return IterableFeed(
            dataset, collate, batch.global_batch_size, batch.per_device, _seed(args), args, **workers
        ), batch
    if (order := _order_of(internals.sampler_for(trainer, dataset))) is None:
        return _other(trainer, own_loader(), saved)
    batch = _kept_batch("dataset", trainer, saved)
    loader = AnyTailLoader(
        dataset,
        batch.global_batch_size,
        batch.per_device,
        seed=_seed(args),
        drop_last=args.dataloader_drop_last,
        dp_rank=args.process_index,
        dp_size=args.world_size,
        collate_fn=collate,
        pin_memory=args.dataloader_pin_memory and torch.accelerator.is_available(),
        persistent_workers=args.dataloader_persistent_workers,
        **order,
        **workers,
    )
    return ElasticFeed(loader), batch


def _seed(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def _order_of(sampler: Any) -> dict[str, Any] | None:
    """The options with which an `ElasticDataLoader` does this sampler's job, if it can."""
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return {}
    if sampler is None or type(sampler) is SequentialSampler:
        return {"shuffle": False}
    return {"lengths": list(sampler.lengths)} if type(sampler) is LengthGroupedSampler else None


def _kept_batch(data: Any, trainer: Any, saved: TrainerBatch | None) -> TrainerBatch:
    size, micro = trainer.args.world_size, internals.batch_per_process(trainer)
    if saved is None:
        return TrainerBatch(data, size * micro * trainer.args.gradient_accumulation_steps, micro, size)
    _require_same_data(data, saved)
    if problem := saved.problem(size, micro):
        raise StateMismatchError(problem)
    return TrainerBatch(data, saved.global_batch_size, micro, size)


def _require_same_data(data: str, saved: TrainerBatch) -> None:
    names = {
        "dataset": "a map-style dataset",
        "iterable": "an iterable dataset",
        "elastic": "an ElasticDataLoader or ElasticStream",
        "other": "a loader or sampler of its own",
    }
    if data != saved.data:
        raise StateMismatchError(
            f"The Trainer was saved with {names[saved.data]} and now has {names[data]}, so its position means other "
            "samples. Undo the change, or export the model and start a new run from it."
        )


def _other(trainer: Any, loader: Any, saved: TrainerBatch | None) -> tuple[Feed, TrainerBatch]:
    for part in parts_of(loader):
        if isinstance(part, DataPosition):
            raise UsageError(
                f"The Trainer's DataLoader reads from an {type(part).__name__}, which makes whole batches already. "
                "Return that object itself from get_train_dataloader."
            )
        if getattr(part, "persistent_workers", False) or not getattr(part, "in_order", True):
            raise UnsupportedStateError(
                "A loader with persistent_workers=True or in_order=False cannot repeat its batches after a restart. "
                "Turn that option off, or use an ElasticDataLoader."
            )
    batch = _kept_batch("other", trainer, saved)
    return OtherFeed(
        loader, batch.global_batch_size // batch.world_size // batch.per_device, _seed(trainer.args)
    ), batch


def _elastic(trainer: Any, loader: Any, saved: TrainerBatch | None) -> tuple[Feed, TrainerBatch]:
    args, total = trainer.args, loader.state_dict()["global_batch_size"]
    rank, size = loader._data_parallel_place()
    if (rank, size) != (args.process_index, args.world_size):
        raise UsageError(
            f"The {type(loader).__name__} was built for rank {rank} of {size}, and the Trainer has rank "
            f"{args.process_index} of {args.world_size}. Build it after the TrainingArguments, without dp_rank=."
        )
    if saved:
        _require_same_data("elastic", saved)
        if saved.global_batch_size != total:
            raise StateMismatchError(
                f"The run has a global batch of {saved.global_batch_size}, by which the Trainer counts its steps, and "
                f"the {type(loader).__name__} has {total}. Pass global_batch_size={saved.global_batch_size}."
            )
    return ElasticFeed(loader), TrainerBatch("elastic", total, total // size // loader.accumulation_steps, size)


def _lend_collator(trainer: Any, loader: Any, for_samples: _Collator) -> None:
    """To a loader that was given no `collate_fn`."""
    holder, name = (loader, "_collate") if isinstance(loader, ElasticStream) else (loader._loader.dataset, "collate")
    if getattr(holder, name) is default_collate:
        collator = trainer.data_collator
        adds_no_labels = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        setattr(holder, name, functools.partial(_collate, for_samples, None if adds_no_labels else collator))


def _collate(for_samples: _Collator, for_rows: _Collator | None, items: list[Any]) -> Any:
    """Packed rows are bare token ids, and collators and models want names."""
    if not isinstance(items[0], torch.Tensor):
        return for_samples(items)
    if for_rows:
        return for_rows([{"input_ids": row.tolist()} for row in items])
    rows = torch.stack(items)
    return {"input_ids": rows, "labels": rows.clone()}
