"""What the commands say about a run."""

from tests.support.commands import dist_ckpt


def marks(run):
    """Each folder's step and marks, oldest first."""
    return [(row["step"], row["marks"]) for row in dist_ckpt("list", run, "--json").json["checkpoints"]]


def sound_steps(run):
    """The steps of a run in which `verify` must find nothing wrong."""
    verified = dist_ckpt("verify", run, "--all", "--json")
    assert verified.code == 0, verified
    return sorted(row["step"] for row in verified.json["checkpoints"])
