"""The metadata services of the three clouds, as one mock on loopback."""

import contextlib
import email.utils
import http.server
import json
import threading
import time

from dist_ckpt import CloudNotice


def azure_event(kind, not_before="", machine="ME"):
    """`not_before` is a timestamp, or the field's text."""
    text = not_before if isinstance(not_before, str) else email.utils.formatdate(not_before, usegmt=True)
    status = "Scheduled" if text else "Started"
    return {"EventId": "id", "EventType": kind, "Resources": [machine], "EventStatus": status, "NotBefore": text}


class _Handler(http.server.BaseHTTPRequestHandler):
    """Each service refuses a request that lacks its header."""

    def do_PUT(self):
        server = self.server
        server.token_requests += 1
        if server.token_status is None:
            self.rfile.read(1)  # no reply, until the client hangs up
            return
        is_valid = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
        self.answer(is_valid, server.token, server.token_status)

    def do_GET(self):
        server, headers, is_google = self.server, self.headers, self.headers["Metadata-Flavor"] == "Google"
        if self.path == "/latest/meta-data/spot/instance-action":
            notice = json.dumps({"action": "terminate", "time": server.spot_time}) if server.shown else None
            token = headers["X-aws-ec2-metadata-token"]
            self.answer(token == server.token or (token is None and server.allows_v1), notice)
        elif self.path == "/computeMetadata/v1/instance/preempted":
            self.answer(is_google, "TRUE" if server.shown else "FALSE")
        elif self.path == "/computeMetadata/v1/instance/maintenance-event":
            self.answer(is_google, server.maintenance)
        elif self.path == "/metadata/scheduledevents?api-version=2020-07-01":
            events = [azure_event("Freeze"), azure_event("Preempt", machine="another"), *server.events]
            events += [azure_event("Preempt", time.time() + 30)] * server.shown
            self.answer(headers["Metadata"] == "true", json.dumps({"Events": events}))
        else:
            self.answer(self.path.startswith("/metadata/instance/compute/name"), "me")

    def answer(self, is_valid, text, status=200):
        self.server.requests += 1
        self.send_response(503 if self.server.is_down else 401 if not is_valid else 404 if text is None else status)
        self.end_headers()
        self.wfile.write((text or "").encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def service(cloud, **state):
    """`shown` is the cloud's spot notice. A `token_status` of None loses the reply, as a hop limit does."""
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(shown=False, is_down=False, requests=0, maintenance="NONE", events=[])
        vars(server).update(token="first", token_status=200, token_requests=0, allows_v1=False)
        vars(server).update({"spot_time": "2099-01-01T00:00:00Z", **state})
        server.notice = CloudNotice(cloud, endpoint=f"http://127.0.0.1:{server.server_port}/", every_seconds=0.01)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def after_some_polls(server):
    """Returns when the watcher has seen the service's present state, or has stopped asking."""
    enough, deadline = server.requests + 8, time.monotonic() + 30
    while server.requests < enough and any(one.name == "dist_ckpt-notice" for one in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
