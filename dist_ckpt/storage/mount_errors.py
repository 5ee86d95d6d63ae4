"""What a filesystem's errors mean."""

from __future__ import annotations

import errno

from dist_ckpt.storage import mounts
from dist_ckpt.storage.retries import Outlook

FULL = {errno.ENOSPC, errno.EDQUOT}
UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}
REFUSED = UNSUPPORTED | {errno.EPERM, errno.EXDEV}  # how mounts say that they have no links or no rename
# The call did not get through. The kernel never reports lost writes with these.
NOT_NOW = {errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EINTR, errno.EBUSY}
# A FUSE program that restarts, a Lustre client that was evicted, a server that is down.
_CUT_OFF = {
    errno.ENOTCONN,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.ESHUTDOWN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
}


def outlook(error: Exception, folder: str) -> Outlook:
    code = error.errno if isinstance(error, OSError) else None
    if code in NOT_NOW:
        return Outlook.PASSING
    # Soft NFS mounts and FUSE report a lost request as EIO. From the host's own disk it means that the disk is failing.
    if code in _CUT_OFF or (code == errno.EIO and not mounts.is_own_disk(folder)):
        return Outlook.NO_CONTACT
    return Outlook.FINAL
