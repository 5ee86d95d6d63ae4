"""Runs gcp-storage-emulator: `python gcs_emulator.py PORT [enforce]`.

It ignores ifGenerationMatch, never pages, and gives no 416. With `enforce` it does these as GCS documents them.
"""

import functools
import http.server
import json
import socketserver
import sys
import threading
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.storage import Storage

PAGE = 5
one_at_a_time = threading.Lock()


def insert(request, response, storage):
    if request.query.get("ifGenerationMatch") == ["0"]:
        try:
            storage.get_file_obj(request.params["bucket_name"], request.data["meta"]["name"])
        except NotFound:
            pass
        else:
            response.status = HTTPStatus.PRECONDITION_FAILED
            return
    objects.insert(request, response, storage)


def ls(request, response, storage):
    objects.ls(request, response, storage)
    if response.status == HTTPStatus.OK:
        page, after = json.loads(response._content), request.query.get("pageToken", [""])[0]
        names = sorted(name for name in page["prefixes"] + [item["name"] for item in page["items"]] if name > after)
        page["prefixes"] = [name for name in page["prefixes"] if name in names[:PAGE]]
        page["items"] = [item for item in page["items"] if item["name"] in names[:PAGE]]
        response.json(page | ({"nextPageToken": names[PAGE - 1]} if len(names) > PAGE else {}))


def get(request, response, storage):
    objects.get(request, response, storage)
    if response.status == HTTPStatus.PARTIAL_CONTENT and not response._content:
        response.status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


def locked(handler, request, response, storage):
    request.data  # noqa: B018  # read first, so that a killed client holds up no other
    with one_at_a_time:
        handler(request, response, storage)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    server_name, server_port = "127.0.0.1", 0
    server_bind = socketserver.TCPServer.server_bind  # without the name look-up


if __name__ == "__main__":
    stricter = {objects.insert: insert, objects.ls: ls, objects.get: get} if "enforce" in sys.argv else {}
    for _, handlers in server.HANDLERS:
        for method, handler in handlers.items():
            handlers[method] = functools.partial(locked, stricter.get(handler, handler))
    storage = Storage(use_memory_fs=True)
    buckets.create_bucket("bucket", storage)
    Server(("127.0.0.1", int(sys.argv[1])), functools.partial(server.RequestHandler, storage)).serve_forever()
