"""`SavedCheckpoint`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError, UsageError, some
from dist_ckpt.format.manifest import Metric
from dist_ckpt.reader import display
from dist_ckpt.reader.config import nested_config
from dist_ckpt.reader.errors import InvalidKeyError
from dist_ckpt.reader.index import KeyIndex
from dist_ckpt.reader.merged import MergedCheckpoint
from dist_ckpt.run.entry import Entry, is_deleted


class SavedCheckpoint:
    """One checkpoint of a run, read with no model and no process group.

    `saved[key]` returns a whole CPU tensor or a Python value, whatever sharding saved it. Only that key's bytes are
    fetched and verified, and each lookup reads them anew. A key is a path through the state, with "/" between the
    names. `keys()` lists the paths to single tensors and values, and the path to a dict gives that whole dict. Where
    the ranks saved different copies you get the lowest rank's, with a warning. `key in saved`, `len(saved)` and
    iteration over the keys work as they do for a dict.

    Args:
        entry: The checkpoint's folder. Do not call this constructor, but index or follow what `open_run` returns.

    Raises:
        UsageError: A lookup names a key that does not exist. This error is also a `KeyError`, and its message gives
            the nearest keys.
        CheckpointNotFoundError: The checkpoint was deleted after it was opened, usually by the trainer's `keep_last`.
        CorruptCheckpointError: The bytes that a lookup needs are damaged. Other keys may still be sound.
        StorageError: The store cannot be read.

    Example:
        saved = open_run("runs/gpt")["best"]
        print(saved.step, saved.metrics, saved["model/norm.weight"].mean())
        model.load_state_dict(saved.state_dict("model"))
    """

    def __init__(self, entry: Entry) -> None:
        if not isinstance(entry, Entry):
            raise UsageError('To get a SavedCheckpoint, write open_run(location)["latest"].')
        if entry.error is not None:
            raise entry.error
        self._checkpoint = MergedCheckpoint(entry.folder)
        self._summary, self._index = self._checkpoint.summary, KeyIndex(self._checkpoint)

    @property
    def step(self) -> int:
        """The step at which the checkpoint was saved."""
        return self._summary.step

    @property
    def metrics(self) -> dict[str, Metric]:
        """The metrics that were passed to the save. The dict is empty if there were none."""
        return self._summary.metrics

    @property
    def config(self) -> dict[str, Any] | None:
        """The `config` of the `Checkpointer` as nested dicts and lists, or None if it had none.

        Secrets are redacted, values that JSON lacks are text, and a name with a dot in it comes back as two levels.
        """
        return None if self._checkpoint.config is None else nested_config(self._checkpoint.config)

    @property
    def world_size(self) -> int:
        """The number of ranks that saved the checkpoint."""
        return self._summary.world_size

    @property
    def location(self) -> str:
        """The path or URL of the checkpoint's folder, which `open_run`, `restore(source=...)` and the commands take."""
        return self._checkpoint.url

    def keys(self) -> list[str]:
        """List the key of every tensor and value, without reading any tensor.

        Returns:
            Keys such as "model/norm.weight", "optimizer/state/model/norm.weight/exp_avg" and "scheduler/last_epoch".

        Raises:
            CheckpointError: The checkpoint has been deleted, is damaged or cannot be reached, as for a lookup.

        Example:
            norms = {key: saved[key].norm() for key in saved.keys() if key.endswith("/exp_avg")}
        """
        with self._reading():
            return list(self._index.leaves)

    def state_dict(self, name: str) -> Any:
        """Read one object of the state, in the form that its `load_state_dict` takes.

        A module's entries have the names of the bare module, without the prefixes that DDP or `torch.compile` add.
        An optimizer's parameters are numbered in the order in which the saving optimizer had them.

        Args:
            name: The object's name in the state, such as "model", or a path such as "models/critic".

        Returns:
            The state dict, with whole CPU tensors. For a plain dict, list or tensor, it is that value itself.

        Raises:
            UsageError: There is no such object. This error is also a `KeyError`, and its message lists the objects.
            CheckpointError: The checkpoint has been deleted, is damaged or cannot be reached, as for a lookup.

        Example:
            model.load_state_dict(saved.state_dict("model"))
            optimizer.load_state_dict(saved.state_dict("optimizer"))
        """
        with self._reading():
            key = self._index.resolve(name)
            if key is None or ((part := self._index.part(key)) and part.is_leaf):
                choices = some(self._index.object_names(), 20)
                raise InvalidKeyError(f"There is no object named {name!r:.300} in {self.location}. It has: {choices}.")
        return self[key]

    def __getitem__(self, key: str) -> Any:
        with self._reading():
            found = self._index.resolve(key)
            if found is None:
                raise self._index.no_such_key(key)
            from dist_ckpt.reader.values import read_object, read_part

            part = self._index.part(found)
            return read_part(self._checkpoint, part) if part else read_object(self._checkpoint, found)

    def __contains__(self, key: object) -> bool:
        with self._reading():
            return self._index.resolve(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SavedCheckpoint):
            return NotImplemented
        return (self.location, self._summary.job_id) == (other.location, other._summary.job_id)

    def __hash__(self) -> int:
        return hash(self.location)

    def __repr__(self) -> str:
        facts = [f"{name} {text}" for name, text in self._facts().items() if text and name != "config"]
        return f"<SavedCheckpoint {display.shown(self.location)}: {'; '.join(facts)}>"

    def _repr_html_(self) -> str:
        return display.html_table(display.shown(self.location), [row for row in self._facts().items() if row[1]])

    def _ipython_key_completions_(self) -> list[str]:
        return self.keys()

    def _facts(self) -> dict[str, str]:
        """From the manifest, which is in memory."""
        objects = some((display.shown(name, 40) for name in self._index.object_names()), display.MAX_ROWS)
        config = display.pairs_text(self._checkpoint.config or {}, 20)
        return {**display.facts(self._summary), "objects": objects, "config": config}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (CorruptCheckpointError, StorageError):
            # The deadline is short, since the store may be down.
            with contextlib.suppress(StorageError):
                if is_deleted(self._checkpoint.folder.with_deadline(10)):
                    raise CheckpointNotFoundError(
                        f"Step {self.step} ({self.location}) was deleted after it was opened, most likely by the "
                        "trainer's keep_last. Take a newer checkpoint, raise keep_last, or keep a step with "
                        "`dist-ckpt pin`."
                    ) from None
            raise
