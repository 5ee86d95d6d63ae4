"""Makes a backup unreachable."""

import contextlib
import os
from pathlib import Path

from tests.campaign.place import is_s3
from tests.support.proxy import ALWAYS, Proxy


@contextlib.contextmanager
def backup_down(location, rank):
    """Every rank enters it. Yields the storage options that lead through the outage."""
    if is_s3(location):
        proxy = Proxy(os.environ["AWS_ENDPOINT_URL"]).__enter__()  # it goes on relaying afterwards
        proxy.add(403, "", ALWAYS)  # unlike a 503, it fails without a minute of retries
        yield proxy.options
        proxy.heal()
    elif rank == 0:
        mount = Path(location).parent
        target = mount.readlink()
        _relink(mount, os.devnull)
        yield {}
        _relink(mount, target)
    else:
        yield {}


def _relink(link, target):
    """In one step, or the backup would look empty for a moment."""
    link.with_suffix(".new").symlink_to(target)
    link.with_suffix(".new").replace(link)
