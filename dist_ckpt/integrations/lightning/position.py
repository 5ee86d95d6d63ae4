"""The training loader's position, which is restored before Lightning has asked for the loader."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer

from dist_ckpt.data.loader import ElasticDataLoader
from dist_ckpt.errors import StateMismatchError, UsageError
from dist_ckpt.state.stateful import DataPosition


class TrainLoaderPosition(DataPosition):
    """Lightning stops after `len(loader)` batches and never exhausts the loader, so its epochs are turned here."""

    loader: ElasticDataLoader

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._settings: dict[str, Any] = {}
        self._restored: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict() if self._settings else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state

    def _check_state(self, state: Any) -> None:
        """Left to `adopt`, which still comes before the first batch."""

    def _data_parallel_place(self) -> tuple[int, int]:
        sampler = self._trainer.distributed_sampler_kwargs or {}
        return sampler.get("rank", 0), sampler.get("num_replicas", 1)

    def adopt(self, loaders: list[Any]) -> None:
        """Take the loader of the epoch that is beginning."""
        trainer, loader = self._trainer, loaders[0]
        if len(loaders) > 1 or not isinstance(loader, ElasticDataLoader):
            raise UsageError(
                "ElasticCheckpoint needs one ElasticDataLoader as the training loader, since no other can go on in "
                f"mid-epoch at any world size. It got {', '.join(type(one).__name__ for one in loaders)}."
            )
        built, wanted = loader._data_parallel_place(), self._data_parallel_place()
        if built != wanted:
            raise UsageError(
                f"The loader was built for data-parallel rank {built[0]} of {built[1]}, and the strategy has rank "
                f"{wanted[0]} of {wanted[1]}. Build it in train_dataloader(); with tensor parallelism, take dp_rank= "
                'and dp_size= from device_mesh["data_parallel"].'
            )
        if (
            trainer.lightning_module.automatic_optimization
            and trainer.accumulate_grad_batches % loader.accumulation_steps
        ):
            raise UsageError(
                f"The loader cuts each step into {loader.accumulation_steps} batches, and accumulate_grad_batches is "
                f"{trainer.accumulate_grad_batches}. Set it to loader.accumulation_steps."
            )
        if not self._settings or loader is not self.loader:
            self.loader, self._settings = loader, loader.state_dict()

    def restored_batches(self) -> int:
        """How many of the present loader's batches lie before the restored position."""
        assert self._restored is not None
        consumed, batch = self._restored["consumed"], self._settings["global_batch_size"]
        if consumed or not self._trainer.reload_dataloaders_every_n_epochs:  # a new epoch may bring other data
            self.loader.load_state_dict(self._restored)
        if consumed % batch:
            raise StateMismatchError(
                f"The checkpoint is {consumed} samples into its epoch, which is no multiple of the new "
                f"global_batch_size of {batch}. Finish the epoch with {self._restored['global_batch_size']}."
            )
        return int(consumed // batch * self.loader.accumulation_steps)

    def move_to(self, epoch: int, batches: int) -> None:
        consumed = batches // self.loader.accumulation_steps * self._settings["global_batch_size"]
        self.loader.load_state_dict(
            {**self._settings, "epoch": epoch, "consumed": min(consumed, self._settings["length"])}
        )
