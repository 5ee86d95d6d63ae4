"""Guards, and the edit that removes each. A guard counts as tested only if its removal is noticed."""

import contextlib
import inspect
import pkgutil
import textwrap

# Each has the function, a text in it, and what replaces that text.
MUTANTS = {
    "latest is kept": ("run.retention:surplus", "kept = {commits[0].id, *recent}", "kept = set()"),
    "overtaken listing": ("run.run:Run._was_overtaken", "oldest = None", "return False"),
    "unsettled manifest": ("protocol.coordinator:Coordinator.commit", "self._unsettled.add(attempt.id)", "pass"),
    "missed backup": ("protocol.coordinator:Coordinator.claim", "lease.generation = head.generation", "pass"),
    "unconfirmed claim": ("run.lease:Lease.take", "self._unconfirmed = claim", "pass"),
    "owner of the claim": ("run.lease:Lease.check_owner", "claim.job_id != self.job_id", "False"),
    "fence before retention": ("run.retention:choose_deletions", "check_fence(run, generation)", "pass"),
    "fence after the commit": (
        "protocol.coordinator:Coordinator.commit",
        "acknowledged.\n        self.lease.check()",
        "\n        pass",
    ),
    "second look at pins": ("run.retention:delete_entry", "entry.id in pins.Marks(run.store).protected", "False"),
    "committed since the listing": ("run.retention:delete_entry", "MANIFEST in sizes", "False"),
    "sync before deleting files": ("run.retention:delete_entry", "folder.sync()", "pass"),
    "byte coverage": ("run.commit:check_reports", "report.data_bytes != size", "False"),
    "deleting mark": ("run.pins:require_present", 'found in Marks(run).marked("deleting")', "False"),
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
    original, function.__code__ = function.__code__, inspect.unwrap(getattr(mutated, "__func__", mutated)).__code__
    try:
        yield
    finally:
        function.__code__ = original
