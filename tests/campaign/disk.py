"""A disk that can be filled: a small tmpfs where mounting is permitted."""

import contextlib
import errno
import subprocess


def _succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


@contextlib.contextmanager
def small_disk(folder):
    """Mounts on the empty `folder`, and yields whether that worked."""
    mounted = _succeeds("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", str(folder))
    try:
        yield mounted
    finally:
        if mounted:
            _succeeds("umount", "--lazy", str(folder))


def fill(ballast):
    """Write the file `ballast` until its disk is full."""
    with ballast.open("ab", buffering=0) as file:
        for _ in range(2**12):
            try:
                file.write(bytes(4096))
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    return
                raise
    raise AssertionError(f"{ballast} is not on a small disk")
