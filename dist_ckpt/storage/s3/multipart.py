"""A multipart upload, since one PUT holds at most 5 GiB. Checkpoints never need one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from botocore.exceptions import ClientError

from dist_ckpt.storage.s3.client import Client
from dist_ckpt.storage.s3.failures import Answer
from dist_ckpt.storage.s3.upload import md5_header
from dist_ckpt.storage.uploads import ABORT_SECONDS, Upload

if TYPE_CHECKING:
    from dist_ckpt.storage.s3.store import S3Store


class MultipartUpload(Upload):
    def __init__(self, store: S3Store, path: str, size: int) -> None:
        super().__init__(store.url_of(path), size)
        self._store, self._path = store, path
        self._parts: list[dict[str, Any]] = []
        self._request = {"Key": store._key(path)}
        self._request["UploadId"] = self._call("create_multipart_upload")["UploadId"]

    def _send_part(self, part: bytes, offset: int) -> None:
        views, number = [memoryview(part)], len(self._parts) + 1
        request = {**self._request, "PartNumber": number, **md5_header(views)}

        async def send(client: Client) -> dict[str, Any]:
            reply = await self._store._uploader.send(client, views, request, "upload_part")
            chosen = f"Checksum{client.options.get('ChecksumAlgorithm', '')}"  # the user's, which must be repeated
            return {"PartNumber": number, **{name: reply[name] for name in ("ETag", chosen) if name in reply}}

        self._parts.append(self._store._run("write", self._path, send))

    def finish(self) -> None:
        self._call("complete_multipart_upload", MultipartUpload={"Parts": self._parts})

    def abort(self) -> None:
        async def request(client: Client) -> None:
            try:
                await client.call("abort_multipart_upload", **self._request)
            except ClientError as error:
                if Answer.of(error).code != "NoSuchUpload":
                    raise

        cast("S3Store", self._store.with_deadline(ABORT_SECONDS))._run("delete", self._path, request)

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._store._run("write", self._path, lambda client: client.call(method, **self._request, **arguments))
