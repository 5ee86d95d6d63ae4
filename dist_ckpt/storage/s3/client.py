"""One bucket's client.

s3fs supplies the session, the credentials and the options. Requests go to its botocore client, because its file API
caches listings, expands patterns, hides 403s and leaves multipart uploads behind.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import botocore.handlers
import s3fs

from dist_ckpt.storage.s3.failures import Answer, NotS3Error, blames_credentials

R = TypeVar("R")


class Client:
    """Makes single requests, with no retry. The user's options are added to each request that takes them."""

    def __init__(self, filesystem: Any, client: Any, bucket: str) -> None:
        self._client, self._bucket = client, bucket
        self._filesystem = filesystem  # it closes the client when it is collected
        self.options = {**filesystem.s3_additional_kwargs, **filesystem.req_kw}

    async def call(self, method: str, **arguments: Any) -> Any:
        reply = await getattr(self._client, method)(**self._arguments(method, arguments))
        if method in ("get_object", "head_object", "put_object") and _is_web_page(reply, arguments["Key"]):
            if "Body" in reply:
                reply["Body"].close()
            raise NotS3Error
        return reply

    async def pages(self, **query: Any) -> AsyncIterator[dict[str, Any]]:
        paginator = self._client.get_paginator("list_objects_v2")
        async for page in paginator.paginate(**self._arguments("list_objects_v2", query)):
            yield _checked(page)

    async def first_key(self, prefix: str) -> str | None:
        """Pages can be empty and still not the last."""
        async for page in self.pages(Prefix=prefix, MaxKeys=1):
            if page.get("Contents"):
                return str(page["Contents"][0]["Key"])
        return None

    def _arguments(self, method: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        meta = self._client.meta
        taken = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        options = {name: value for name, value in self.options.items() if name in taken and value is not None}
        return {**options, "Bucket": self._bucket, **arguments}


class _FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    @staticmethod
    def close_session(loop: asyncio.AbstractEventLoop, session: Any) -> None:
        """s3fs would close it on whichever loop the collecting thread runs, such as a notebook's, and fail there."""
        if asyncio._get_running_loop() and loop.is_running():
            asyncio.run_coroutine_threadsafe(session.__aexit__(None, None, None), loop)
        else:
            s3fs.S3FileSystem.close_session(loop, session)


class Session:
    """What all views of one store share. It reads the credentials again when the server refuses them."""

    def __init__(self, root: str, options: Mapping[str, Any], deadline: float) -> None:
        silence = min(60.0, deadline / 3)
        config = {
            "max_pool_connections": 32,
            "connect_timeout": min(10.0, silence),
            "read_timeout": silence,
            # botocore's own loop counts tries and not time, and draws from the training run's random generator.
            "retries": {"total_max_attempts": 1},
            # It would hash on the one thread that serves all requests. Uploads bring their checksum along.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **options.get("config_kwargs", {}),
        }
        config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
        self._options = {**options, "config_kwargs": config, "use_listings_cache": False, "skip_instance_cache": True}
        self._filesystem = _FileSystem(**self._options)
        self.silence: float = config["read_timeout"] or silence
        self.bucket: str = self._filesystem.split_path(f"{root}/file")[0]  # an access point's has a slash in it

    async def send(self, request: Callable[[Client], Awaitable[R]], *, retry_denial: bool) -> R:
        """Some servers say no more than "denied" of credentials that were rotated, which is worth one more try."""
        filesystem = self._filesystem
        try:
            return await request(await self._client(filesystem))
        except Exception as error:
            is_denied = retry_denial and Answer.of(error).is_denial
            if (is_denied or blames_credentials(error)) and filesystem is self._filesystem:
                self._filesystem = _FileSystem(**self._options)
            if not is_denied:
                raise
        return await self.send(request, retry_denial=False)

    async def _client(self, filesystem: Any) -> Client:
        await filesystem.set_session()
        client = await filesystem.get_s3(self.bucket)
        if ":" in self.bucket and not self.bucket.startswith("arn:"):  # Ceph's tenant:bucket
            client.meta.events.unregister("before-parameter-build.s3", botocore.handlers.validate_bucket_name)
        return Client(filesystem, client, self.bucket)


def _is_web_page(reply: dict[str, Any], key: str) -> bool:
    """A gateway's own "200 OK" must pass neither for a stored file nor for a damaged one."""
    is_html = reply.get("ContentType", "").startswith("text/html") and not key.endswith((".html", ".htm"))
    return not reply["ResponseMetadata"].get("RequestId") and (is_html or "ETag" not in reply)


def _checked(page: dict[str, Any]) -> dict[str, Any]:
    if not page.keys() & {"IsTruncated", "KeyCount"}:
        raise NotS3Error
    return page
