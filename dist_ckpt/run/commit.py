"""Making a rank's shard durable, and publishing the manifest once all are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dist_ckpt.errors import CheckpointError, StepMismatchError, StorageError, some
from dist_ckpt.format.document import checksum, seal
from dist_ckpt.format.names import MANIFEST, CheckpointId, receipt_name
from dist_ckpt.format.receipt import Receipt
from dist_ckpt.format.tree import Tree
from dist_ckpt.run.cloning import CloneRules
from dist_ckpt.storage import Store

_VISIBILITY_PAUSES = (0.05, 0.25, 1.0, 2.0)  # network filesystems cache listings


class ShardReport(NamedTuple):
    """What a rank tells rank zero about its receipt."""

    id: CheckpointId
    checksum: str
    files: dict[str, int]  # with the receipt
    data_bytes: int
    values: dict[str, Tree]  # those that this rank contributes to the manifest
    cloned_bytes: int = 0

    @staticmethod
    def total(reports: Sequence[ShardReport]) -> int:
        return sum(sum(report.files.values()) for report in reports)


class Attempt(NamedTuple):
    """One try at saving a step."""

    id: CheckpointId
    job_id: str
    needs_room: bool = False  # whether what an earlier job or save left behind must be deleted first
    clone_rules: CloneRules | None = None  # if the save is incremental
    is_local: bool = False

    def receipt(self, rank: int) -> Receipt:
        """The receipt of a rank that has written nothing yet."""
        return Receipt(rank, self.id.step, self.id.generation, self.id.attempt, self.job_id, [])


def write_receipt(folder: Store, receipt: Receipt, data_bytes: int) -> ShardReport:
    if receipt.files:
        folder.sync()  # the receipt vouches for the files, so they are durable first
    data = seal(receipt)
    folder.put(receipt_name(receipt.rank), data)
    return ShardReport(
        CheckpointId(receipt.generation, receipt.attempt, receipt.step),
        checksum(data),
        {receipt_name(receipt.rank): len(data), **{file.name: file.size for file in receipt.files}},
        data_bytes,
        {},
    )


def check_coverage(found: CheckpointId, reports: Sequence[ShardReport], planned: Sequence[int]) -> None:
    """The receipts are of this attempt, and cover the plan."""
    for rank, (report, size) in enumerate(zip(reports, planned, strict=True)):
        if report.id != found:
            raise StepMismatchError(f"Rank {rank} wrote {report.id.folder} while rank 0 wrote {found.folder}.")
        if report.data_bytes != size:
            raise CheckpointError(f"Rank {rank} wrote {report.data_bytes} bytes of the {size} planned for it.")


def check_reports(folder: Store, found: CheckpointId, reports: Sequence[ShardReport], planned: Sequence[int]) -> None:
    """The receipts cover the plan, and their files can be seen from here."""
    check_coverage(found, reports, planned)
    for pause in (0, *_VISIBILITY_PAUSES):
        folder.runtime.sleep(pause)
        visible = folder.sizes()
        hidden = [rank for rank, report in enumerate(reports) if not all_present(report.files, visible)]
        if not hidden:
            return
    raise StorageError(
        f"Rank 0 cannot see the files of rank {some(hidden)} in {folder.url}, so nothing was committed. "
        "The location must be shared by all nodes: a network filesystem or an object store."
    )


def all_present(files: Mapping[str, int], visible: Mapping[str, int]) -> bool:
    return all(visible.get(name) == size for name, size in files.items())


def publish(folder: Store, manifest: bytes) -> None:
    if not folder.create(MANIFEST, manifest):
        raise StorageError(f"{folder.url} already holds another checkpoint, which was left as it is.")


def withdraw_if_swept(folder: Store, reports: Sequence[ShardReport]) -> None:
    """For a fenced job: take back a manifest that came after its successor had swept the files away."""
    visible = folder.sizes()
    if not all(all_present(report.files, visible) for report in reports):
        folder.delete(MANIFEST)
        folder.remove_folder("")
