"""A Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants

from pagewarden_engine.checkpoint import hub as hub_module

MODEL = "owner/tiny"
TOKEN = "made-up-token"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        request = f"{self.command} {path.rsplit('/', 1)[-1]}"
        if hub.outages[request] > 0:
            hub.outages[request] -= 1
            self.reply(503)
        elif request == hub.stalls_at:
            self.reply(200, b"the start", {"Content-Length": 3000})
            hub.stopped.wait()
        elif MODEL not in path or hub.private:
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            if "/revision/" in path and not path.endswith("/v1"):
                self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
                return
            files = [{"rfilename": name} for name in hub.files]
            self.reply(
                200, json.dumps({"id": MODEL, "sha": hub.commit, "siblings": files}).encode()
            )
        elif hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        else:
            name = path.split("/", 5)[5]
            hub.requested.add(name)
            data = hub.files[name]
            etag = hashlib.sha256(data).hexdigest()
            status = 206 if hub.has_ranges and self.headers["Range"] else 200
            if status == 206:
                first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
                data = data[int(first) : int(last) + 1 if last else None]
            hub.sent[name] += len(data) if self.command == "GET" else 0
            self.reply(status, data, {"X-Repo-Commit": hub.commit, "ETag": etag})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.requested, self.gated = files, set(), False
        self.commit, self.private, self.stalls_at = "c" * 40, False, None
        self.outages = Counter()  # how many times to fail a request, such as "GET config.json"
        self.has_ranges, self.sent = True, Counter()  # bytes, by file
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


@contextmanager
def serving(files, cache, monkeypatch):
    hub = Hub(files)
    address = f"http://127.0.0.1:{hub.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hub_module, "RETRY_DELAYS", (0, 0))
    hub.env = {  # the same, for another process
        "HF_ENDPOINT": address,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    yield hub
    hub.stop()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
