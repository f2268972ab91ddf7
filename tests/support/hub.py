"""A hub on loopback that serves one folder, and can misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "c0ff"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refusal = None  # a status and an error code
        self.budget = None  # bytes of weights to send before every connection is cut
        self.corrupt = False
        self.flowing = threading.Event()  # while it is clear, whole weight files are held back
        self.flowing.set()
        self.sent = 0  # bytes of weights
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        if hub.refusal:
            return self._answer(hub.refusal[0], b"{}", {"X-Error-Code": hub.refusal[1]})
        if self.path.startswith("/api/models?"):
            tasks = {"owner/model": "image-text-to-text", "owner/modern-painter": "text-to-image"}
            found = [{"id": name, "pipeline_tag": task} for name, task in tasks.items() if "search=mod" in self.path]
            return self._answer(200, json.dumps(found).encode(), {})
        if self.path.startswith("/api/"):
            info = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            return self._answer(200, json.dumps(info).encode(), {})
        data = hub.files[name]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self._answer(200, data, headers)
        if hub.corrupt and name.endswith(".safetensors"):
            data = data[:-1] + bytes([data[-1] ^ 1])
        body = data[int(wanted[1]) : int(wanted[2]) + 1]
        headers["Content-Length"] = len(body)
        if name.endswith(".safetensors"):
            if len(body) > len(data) // 2:
                hub.flowing.wait(60)
            body = body if hub.budget is None else body[: max(0, hub.budget - hub.sent)]
            hub.sent += len(body)
        return self._answer(206, body, headers)

    do_HEAD = do_GET
