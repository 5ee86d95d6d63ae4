"""Guards, and the edit that removes each. A guard counts as tested only if its removal is noticed."""

import contextlib
import inspect
import pkgutil
import textwrap

_COMMIT, _DELETE = "protocol.coordinator:Coordinator.commit", "run.deletion:delete_entry"
_CLONE = "run.incremental:IncrementalFiles._clone"
_LOCAL_SAVE, _SWEEP = "protocol.local.tier:LocalTier._save", "protocol.local.tier:LocalTier._sweep"
# Each has the function, a text in it, and what replaces that text.
MUTANTS = {
    # Committing.
    "byte coverage": ("run.commit:check_coverage", "report.data_bytes != size", "False"),
    "fence after the commit": (_COMMIT, "acknowledged.\n        self.lease.check()", "\n        pass"),
    "unsettled manifest": (_COMMIT, "self.housekeeper.unsettled.add(attempt.id)", "pass"),
    "new generation after an unknown outcome": (_COMMIT, "self._needs_generation = True", "pass"),
    "manifest over swept files": (_COMMIT, "commit.withdraw_if_swept(folder, reports)", "pass"),
    "unconfirmed claim": ("run.lease:Lease.take", "self._tried.add(generation)", "pass"),
    "owner of the claim": ("run.lease:Lease.check", "claim.job_id != self.job_id", "False"),
    # Choosing.
    "overtaken listing": ("run.run:Run._was_overtaken", "oldest = None", "return False"),
    "second read": ("format.document:read_twice", "*doubted if absent else doubted[:2]", ""),
    "no false fresh start": ("run.places:Places.require_new", "shown is not None and", "False and"),
    "checkpoint that has just arrived": ("run.places:Places.require_new", "return shown is None", "return True"),
    "milestone's fork": ("run.milestones:find_milestone", "record.fork == line.fork_at(step)", "True"),
    # Two places.
    "job of a generation": ("run.line:Line._includes", "own == job", "True"),
    "parted histories": ("run.places:Places._leader", "if not outranks(", "if False and outranks("),
    "step of the later job": ("run.places:outranks", "older.id.step > newer.id.step", "False"),
    "claims of the later job": ("run.places:outranks", "return _has_claim", "return True or _has_claim"),
    "backup seen a moment ago": ("run.places:Places.view", "if self.outage and", "if False and"),
    "missed backup": (
        "protocol.coordinator:Coordinator._note_places",
        "places is not None and places.outage is not None",
        "False",
    ),
    "generation above its line": ("run.lease:Lease._next", ", *self._branch.line.generations", ""),
    "renewal after late registration": ("run.lease:Lease.register", "self.needs_renewal = True", "pass"),
    "fence of the backup": ("run.lease:Lease.check", "backup is not None and", "False and"),
    "one run for two first jobs": ("run.lease:Lease.join_earlier_run", "generation > 1", "False"),
    # Copying.
    "copy that came after the takeover": (
        "tiers.job_replicator:JobReplicator._check_late_copies",
        "self.target.newest.generation < checkpoint.summary.generation",
        "False",
    ),
    "unseen work in the backup": (
        "tiers.job_replicator:JobReplicator._refresh_target",
        "if tip is not None and",
        "if False and",
    ),
    "parted copies": ("tiers.replicator:Replicator.compare", "raise diverged(ours, theirs)", "return True"),
    "copy read back": ("tiers.copying:place_file", "damage := read_and_check(folder, rank, file, data)", "False"),
    "receipt read back": ("tiers.copying:copy_ranks", "if not folder.holds(name, data)", "if False"),
    "receipts of other ranks": (
        "tiers.copying:unvouched_ranks",
        "folder.holds(receipt_name(rank), checkpoint.receipt_bytes(rank))",
        "True",
    ),
    "copy durable before its manifest": ("tiers.copying:publish_copy", "folder.sync()", "pass"),
    "files checked after the copy": (
        "tiers.copying:publish_copy",
        "unfinished_ranks(checkpoint, folder.sizes()) or",
        "",
    ),
    # Cloning.
    "two copies": ("run.cloning:CloneRules.rivals", "self.keep.last != 1", "False"),
    "step saved twice": ("run.cloning:CloneRules.rivals", "other.step != step and ", ""),
    "own bytes for keep_every": ("run.cloning:CloneRules.stands_alone", "self.keep.every and", "False and"),
    "clones of this generation": (_CLONE, "other.generation == found.generation", "True"),
    "header of a clone": (_CLONE, "_passes(_has_its_header, cloner, made)", "True"),
    "clones read in rotation": (_CLONE, "clones[number].copy.checked = found.attempt", "pass"),
    "clone read back": ("tiers.copying:place_file", "read_and_check(folder, rank, file, data) is None", "True"),
    "two copies in the backup": ("tiers.neighbours:Neighbours._avoided.func", "other in rivals", "other in ()"),
    "links that two copiers made": ("tiers.copying:copy_ranks", "afterwards.shares_too_much(file)", "False"),
    # On the nodes.
    "local checkpoint of the newest claim": (
        "run.local_history:LocalHistory.job_of",
        "found.attempt <= last",
        "True",
    ),
    "job of a local checkpoint": (
        "protocol.local.inventory:Inventory._list",
        "holding.summary.job == self._history.job_of(found)",
        "True",
    ),
    "location of the claim": ("run.local_history:LocalHistory.job_of", "self.is_here and ", ""),
    "work that the nodes have not seen": ("run.local_history:agrees_with", "return tip is None", "return True"),
    "new generation after any restore": (
        "protocol.coordinator:Coordinator.continue_from",
        " or self.settings.local_dir is not None",
        "",
    ),
    "local checkpoint in the next claim": (
        "protocol.local.tier:LocalTier.continue_from",
        "local_line.restart(summary)",
        "local_line.restart(None)",
    ),
    "newer checkpoint in the location": (
        "protocol.restore:Restore._choose_on_nodes",
        "local.id >= stored.summary.id",
        "True",
    ),
    "pending rollback": ("protocol.restore:Restore._choose_on_nodes", "not self._handoff.is_obeyed_by(local)", "False"),
    "copy on the peer": (_LOCAL_SAVE, "self._copies.exchange(folder, written[0])", "pass"),
    "copy is verified": ("protocol.local.copies:_Arrival.take", "if is_damaged:", "if False:"),
    "failed copy": (_LOCAL_SAVE, "self._copies.confirm", "int"),
    "newest local checkpoint is kept": (_SWEEP, "not is_kept and ", ""),
    "successor's local checkpoints are kept": (_SWEEP, "found.generation <= attempt.generation", "True"),
    "user's files on a node": ("tiers.node_folder:NodeFolder.sweep", "filter(is_own_file, ", "filter(None, "),
    "second snapshot": ("protocol.job:Job.save_locally", "if self.in_flight.is_open", "if False"),
    "other copy of a damaged file": ("protocol.local.inventory:Inventory.drop_unsound", "bool(found)", "False"),
    # Deleting.
    "latest is kept": ("run.retention:judge_commits", "if entry.id in ids", "if entry.id in ids - set(recent)"),
    "unseen work is kept": ("run.retention:judge_commits", "line.is_recorded and", "False and"),
    "best across a takeover": ("run.branch:Branch.take_over", "line.contenders | contenders", "line.contenders"),
    "best of a sibling": ("run.branch:Branch._is_overtaken", "is_sibling or ", ""),
    "fence before retention": (
        "protocol.housekeeping:Housekeeper.after_failure",
        "self._lease.check(ledger.store)",
        "pass",
    ),
    "own commit before retention": ("protocol.housekeeping:Housekeeper._retain", "newest.summary == head", "True"),
    "whole before older ones go": ("run.deletion:require_firm", "entry.id in ledger.firm", "True"),
    "second look at pins": (_DELETE, "pins.Marks(store).protect(entry, is_full=is_full)", "False"),
    "committed since the listing": (_DELETE, "MANIFEST in sizes", "False"),
    "sync before deleting files": (_DELETE, "_sync_unless_gone(folder)", "pass"),
    "deleting mark": ("run.pins:pin", 'found in Marks(run).marked("deleting")', "False"),
    "room in a full backup": ("run.retention:judge_commits", "is_full and is_left_behind", "False"),
    "room on a full store": ("protocol.housekeeping:Housekeeper.after_failure", "is_full=is_full", "is_full=False"),
}


@contextlib.contextmanager
def applied(name):
    """With None, nothing is changed."""
    if name is None:
        yield
        return
    place, old, new = MUTANTS[name]
    function = inspect.unwrap(pkgutil.resolve_name(f"dist_ckpt.{place}"))
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{place} no longer has the text of the mutant {name!r}"
    exec("from __future__ import annotations\n" + source.replace(old, new), function.__globals__, scope)
    mutated = scope[function.__name__]
    mutated = getattr(mutated, "__func__", getattr(mutated, "func", mutated))  # a static method, or a cached property
    original, function.__code__ = function.__code__, inspect.unwrap(mutated).__code__
    try:
        yield
    finally:
        function.__code__ = original
