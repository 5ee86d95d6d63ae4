"""Writes the frozen runs and the record of the API. Run it against the release that defines the format.

    PYTHONPATH=RELEASE:. python -P -m tests.frozen.freeze RELEASE

RELEASE is the folder that holds that release's `dist_ckpt` package; for format 1 it is `src` of commit 53c0786.
`-P` keeps the working tree's package from being imported instead. Whatever exists already is never rewritten, since
a fixture that newer code wrote would prove nothing. A new format gets new folders.
"""

import tests.support.environment  # noqa: F401  # isort: skip

import shutil
import sys
import tempfile
from pathlib import Path

import dist_ckpt
from tests.frozen import api, dcp_job, job, lightning_job, small_job

HERE = Path(__file__).parent
WRITERS = {
    "format-1": job.write_run,
    "format-1-dcp": dcp_job.write_run,
    "format-1-lightning": lightning_job.write_run,
    "format-1-backed-up": small_job.write_backed_up_run,
    "format-1-damaged": small_job.write_damaged_run,
}


def blank_provenance():
    """Keep this machine's paths out of the checkpoints. This reaches into the release, so no test may call it."""
    from dist_ckpt.engine import milestone

    from dist_ckpt import checkpointer
    from dist_ckpt.format.manifest import Provenance
    from dist_ckpt.integrations.dcp import writer

    for module in (checkpointer, milestone, writer):
        module.current_provenance = Provenance


def freeze(name, release):
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, name)
        WRITERS[name](written)
        private = [scratch, str(release), str(Path.cwd()), str(Path.home()), sys.prefix]
        for file in filter(Path.is_file, written.rglob("*")):
            assert not [text for text in private if text.encode() in file.read_bytes()], file
        shutil.copytree(written, HERE / name)


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    assert Path(dist_ckpt.__file__).resolve().parents[1] == release != HERE.resolve().parents[1], dist_ckpt.__file__
    blank_provenance()
    for name in WRITERS:
        if not (HERE / name).exists():
            freeze(name, release)
    if not api.RECORD.exists():
        api.write_record()
