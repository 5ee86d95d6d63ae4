"""A loopback proxy in front of the test S3 server, which misbehaves on request."""

import contextlib
import http.client
import http.server
import math
import re
import socket
import struct
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from tests.support.environment import ACCESS_KEY, SECRET_KEY

ALWAYS = math.inf

_CODES = {
    403: "AccessDenied",
    409: "ConditionalRequestConflict",
    500: "InternalError",
    501: "NotImplemented",
    503: "SlowDown",
    507: "XMinioStorageFull",
}
_LEFT_OUT = {"ignore the condition": "if-none-match", "ignore CRC32": "x-amz-checksum-crc32", "accept the key": None}


@dataclass
class Rule:
    """What to do with the next `times` requests whose "METHOD /path?query" matches `pattern`.

    `action` is an HTTP status, a status and an S3 code (None for a gateway's page of HTML), or one of:
      "count"       pass the request on as it is
      "reset"       close the connection without passing the request on
      "silence"     never answer
      "stall"       stop reading the request halfway through its body
      "flip"        pass the request on with one bit of its body changed
      "lost reply"  pass the request on, then close the connection
      "cut reply"   pass the request on, and close the connection halfway through the body
      "ignore the condition"  pass the request on without If-None-Match, as an old server would treat it
      "ignore CRC32"          the same for that checksum
      "accept the key"        pass the request on, signed with the server's own credentials
    """

    action: int | tuple[int, str | None] | str
    pattern: str = ""
    times: float = 1
    header: str | None = None  # match only requests that have it
    key: str = ""  # match only requests that are signed with this access key
    hits: int = 0


class Proxy:
    """Use it as a context manager, and give `options` as `storage_options`."""

    def __init__(self, endpoint, on_hit=lambda rule, request: None):
        self.upstream = urlsplit(endpoint)
        assert self.upstream.hostname == "127.0.0.1", endpoint
        self.requests = []
        self.closed = threading.Event()
        self._rules, self._on_hit, self._lock = [], on_hit, threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.options = {"endpoint_url": f"http://127.0.0.1:{self._server.server_port}"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def add(self, *args, **options):
        self._rules.append(Rule(*args, **options))
        return self._rules[-1]

    def heal(self):
        self._rules = []

    def action_for(self, request, headers, has_body):
        """Asked before the body is read, when only a stall can begin, and again afterwards."""
        with self._lock:
            if has_body:
                self.requests.append(request)
            for rule in self._rules:
                wanted = re.search(rule.pattern, request) and (rule.header is None or rule.header in headers)
                wanted = wanted and (rule.action != "stall") == has_body
                if wanted and rule.key in headers.get("Authorization", "") and rule.hits < rule.times:
                    rule.hits += 1
                    self._on_hit(rule, request)
                    return rule.action
        return None


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self):  # without the name look-up
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, request, client_address):
        """Clients that give up, or are killed, are the point."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, request = self.server.proxy, f"{self.command} {self.path}"
        size = int(self.headers.get("Content-Length", 0))
        if proxy.action_for(request, self.headers, has_body=False):
            self.rfile.read(size // 2)
            proxy.closed.wait()
            self.close_connection = True
            return
        body = self.rfile.read(size)
        action = proxy.action_for(request, self.headers, has_body=True)
        if isinstance(action, int | tuple):
            self._refuse(*(action if isinstance(action, tuple) else (action, _CODES[action])))
            return
        if action == "flip":
            body, action = body[:-1] + bytes([body[-1] ^ 1]), None
        action = None if action == "count" else action
        if action in _LEFT_OUT:
            self._sign_again(without=_LEFT_OUT[action])
            action = None
        if action == "silence":
            proxy.closed.wait()
        elif action != "reset":
            status, headers, data = self._forward(proxy.upstream, body)
            if action is None:
                self._reply(status, headers, data)
                return
            if action == "cut reply":
                self._reply(status, headers, data[: len(data) // 2])
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # RST, not FIN
        self.connection.close()
        self.close_connection = True

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def _refuse(self, status, code):
        text = f"<Error><Code>{code}</Code><Message>injected</Message></Error>" if code else "<html><body/></html>"
        self._reply(status, [("Content-Length", len(text))], b"" if self.command == "HEAD" else text.encode())

    def _sign_again(self, without):
        names = {"host", "content-length", "content-md5", "if-none-match", "range", "x-amz-checksum-crc32"} - {without}
        kept = {name.title(): value for name, value in self.headers.items() if name.lower() in names}
        request = AWSRequest(self.command, f"http://{kept['Host']}{self.path}", kept)
        request.context["client_config"] = Config(s3={"payload_signing_enabled": False})
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
        self.headers = request.headers

    def _forward(self, upstream, body):
        # The Host header goes on unchanged, because the signature covers it.
        with contextlib.closing(http.client.HTTPConnection(upstream.hostname, upstream.port)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            reply = server.getresponse()
            data = reply.read()
        headers = {name.title(): value for name, value in reply.getheaders()}
        for name in ("Connection", "Transfer-Encoding"):
            headers.pop(name, None)
        if self.command != "HEAD":
            headers["Content-Length"] = len(data)
        return reply.status, headers.items(), data

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
