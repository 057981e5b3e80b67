"""A stand-in for the Hugging Face hub on loopback, for the real client libraries."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class FakeHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (name, branch or commit) -> (commit, files)
        self.requests = []
        self.failure = None  # a status, "gated" or "hang"
        self.failing = ""  # a regular expression for the requests that fail
        self.lists = True  # False: as a mirror, which has no API and no error codes
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def publish(self, name, folder, branch="main"):
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[name, branch] = self.revisions[name, commit] = commit, files
        return commit

    def fail(self, failure, failing=""):
        self.failure, self.failing = failure, failing
        self.requests.clear()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, request = self.server, f"{self.command} {self.path}"
        hub.requests.append(request)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        failure = hub.failure if re.search(hub.failing, request) else None
        if failure == "hang":
            return hub.closing.wait()
        if failure:
            return self.refuse(401, "GatedRepo") if failure == "gated" else self.refuse(failure)
        path = unquote(self.path.partition("?")[0]).replace("/datasets/", "/").replace("/models/", "/")
        api = hub.lists and re.fullmatch(r"/api/(\w+/\w+)/(revision|tree|paths-info)/(\w+)(/.*)?", path)
        if not (asked := api or re.fullmatch(r"/(\w+/\w+)/(resolve)/(\w+)/(.+)", path)):
            return self.refuse(404)
        name, route, revision, file = asked.groups()
        if (name, "main") not in hub.revisions:
            return self.refuse(401, "RepoNotFound")
        if (name, revision) not in hub.revisions:
            return self.refuse(404, "RevisionNotFound")
        commit, files = hub.revisions[name, revision]
        if file and file not in files:
            return self.refuse(404, "EntryNotFound", commit)
        if route == "resolve":
            return self.reply(
                200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]
            )
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        names = [each for each in files if route == "tree" or each in sent]
        tree = [{"type": "file", "path": each, "size": len(files[each]), "oid": commit} for each in names]
        return self.reply(200, {}, json.dumps(info if route == "revision" else tree).encode())

    do_HEAD = do_POST = do_GET

    def refuse(self, status, code=None, commit=None):
        headers = {"X-Error-Code": code} | ({"X-Repo-Commit": commit} if commit else {})
        self.reply(status, headers if code and self.server.lists else {})

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass
