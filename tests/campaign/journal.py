"""What the jobs of one run did, in order. It is outside the run, so no fault touches it."""

import json
import os
from types import SimpleNamespace


class Journal:
    def __init__(self, path):
        self.path = path
        self._records, self._offset = [], 0
        path.touch()

    def write(self, what, job, rank=None, **details):
        """One appending write, which a signal cannot tear."""
        fd = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(fd, json.dumps({"what": what, "job": job, "rank": rank, **details}).encode() + b"\n")
        os.close(fd)

    def read(self, what=None, job=None):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        self._records += (SimpleNamespace(**json.loads(line)) for line in whole.splitlines())
        return [record for record in self._records if what in (None, record.what) and job in (None, record.job)]
