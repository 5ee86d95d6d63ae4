"""What a failed S3 request means: whether to try again, and what to tell the user."""

from __future__ import annotations

import asyncio
import re
from typing import NamedTuple

import aiohttp
from botocore import exceptions
from botocore.parsers import ResponseParserError
from botocore.retries.standard import RetryContext, ThrottledRetryableChecker, TransientRetryableChecker

from dist_ckpt.storage.network import PASSING_STATUSES, one_line
from dist_ckpt.storage.retries import Contact, Outlook

_CHECKERS = (TransientRetryableChecker(), ThrottledRetryableChecker())
_PASSING_STATUSES = {409, *PASSING_STATUSES}  # two conditional writes of one key can conflict
# botocore knows only Amazon's names for throttling.
_PASSING_CODE = re.compile(
    "SlowDown|Throttl|TooManyRequests|RateLimit|RequestRate|QpsLimit|ServerBusy|InternalError|ServiceUnavailable"
    "|IncompleteBody|BadDigest|ChecksumMismatch|SHA256Mismatch"
)
_STALE_CODES = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSecurityToken",
    "InvalidToken",
    "InvalidTokenId",
    "RequestExpired",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
# Their source may be down or throttled, or a file of them may be half rewritten.
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.ConfigParseError,
    exceptions.ProfileNotFound,
)
_BROKEN_REPLY = (OSError, asyncio.TimeoutError, aiohttp.ClientError, exceptions.IncompleteReadError)


class NotS3Error(Exception):
    """A web server or a login page has answered in the store's place. Its reply must not pass for an empty run."""


class Answer(NamedTuple):
    """The server's reply behind an error. The status is 0 if there was none."""

    status: int = 0
    code: str = ""  # empty if the reply was not S3's own, but a gateway's
    message: str = ""

    @staticmethod
    def of(error: BaseException) -> Answer:
        if not isinstance(error, exceptions.ClientError):
            return Answer()
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code, message = (error.response.get("Error", {}).get(field) or "" for field in ("Code", "Message"))
        return Answer(status, "" if code == str(status) else code, message)

    @property
    def is_full(self) -> bool:
        return self.status == 507 or "Quota" in self.code

    @property
    def is_denial(self) -> bool:
        return self.status in (401, 403) and self.code in ("", "AccessDenied", "Unauthorized")


def blames_credentials(error: Exception) -> bool:
    """Whether reading the credentials again could help."""
    has_expired = isinstance(error, RuntimeError) and "credentials" in str(error)  # botocore has no class for it
    return has_expired or isinstance(error, _NO_CREDENTIALS) or Answer.of(error).code in _STALE_CODES


def outlook(error: Exception, contact: Contact) -> Outlook:
    answer = Answer.of(error)
    if blames_credentials(error):  # those that never worked are wrong, and not out of date
        may_return = contact.has_worked if answer.status else contact.is_known
        return Outlook.PASSING if may_return else Outlook.FINAL
    if isinstance(error, NotS3Error | ResponseParserError) or (answer.status == 404 and not answer.code):
        return Outlook.PASSING if contact.is_known else Outlook.FINAL  # a gateway may have lost its route
    context = RetryContext(1, parsed_response={"Error": {"Code": answer.code}}, caught_exception=error)
    if not answer.is_full and (
        any(checker.is_retryable(context) for checker in _CHECKERS)
        or answer.status in _PASSING_STATUSES
        or _PASSING_CODE.search(answer.code)
        or isinstance(error, _BROKEN_REPLY)
    ):
        return Outlook.PASSING if answer.code or answer.status == 429 else Outlook.NO_CONTACT
    return Outlook.FINAL


def cause_of(error: Exception) -> str:
    answer = Answer.of(error)
    if isinstance(error, NotS3Error | ResponseParserError):
        return "the reply is not an S3 server's. Check the endpoint"
    if not answer.status:
        return f"{one_line(str(error)) or type(error).__name__}. Check the endpoint, the credentials and the network"
    said = ": ".join(filter(None, (f"{answer.status} {one_line(answer.code)}".strip(), one_line(answer.message))))
    if answer.code == "NoSuchBucket":
        return f"the bucket does not exist ({said}). Check its name, or create it"
    if answer.is_denial or answer.code in _STALE_CODES:
        return f"access refused ({said}). Check the credentials and their permissions"
    return f"the server answered {said}" + ("" if answer.code else ". Check the endpoint")
