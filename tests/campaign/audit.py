"""Reads every byte of every checkpoint that the last fault left visible."""

from dist_ckpt import CheckpointError
from dist_ckpt.format.names import MANIFEST
from dist_ckpt.run.run import Run
from dist_ckpt.sources.verify import verify
from dist_ckpt.storage import open_store
from tests.campaign.place import options_for


def audit(location, seconds):
    """Returns the sound folders, and the damaged ones with their first problem."""
    sound, damaged = [], {}
    for entry in Run(open_store(location, options_for(location), seconds)).entries():
        if entry.committed:
            try:
                problems = verify(entry.open())
            except CheckpointError as error:
                problems = [error]
            if not problems:
                sound.append(entry.id.folder)
            elif MANIFEST in entry.folder.names():  # otherwise a live job's retention took it meanwhile
                damaged[entry.id.folder] = str(problems[0])
    return sound, damaged
