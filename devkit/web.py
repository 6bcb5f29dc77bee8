"""An HTTP server on loopback whose answers are scripted, and a stand-in for the Hugging Face Hub on it."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_secret0123456789"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(self)
        self.server.answer(self)

    do_HEAD = do_POST = do_DELETE = do_PUT = do_GET

    def reply(self, body=b"", status=200, length=None, **headers):
        """`length` is what the header promises; False leaves it out."""
        self.send_response(status)
        if length is not False:
            self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a client may hang up, or be killed
            super().handle()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(answer=None, handler=Handler):
    """The server's `answer` is a function of the request. It has a `url`, and keeps its `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def ranged(request, data, **headers):
    """Returns what was sent."""
    asked = re.fullmatch(
        r"bytes=(\d+)-(\d*)", request.headers["Range"] or request.headers["x-ms-range"] or ""
    )
    if not asked:
        request.reply(data, **headers)
        return data
    part = data[int(asked[1]) : int(asked[2] or len(data)) + 1]
    request.reply(
        part, 206, Content_Range=f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(data)}", **headers
    )
    return part


class Hub:
    """The gated dataset `me/speech`. Each of `faults` answers one download in its place."""

    def __init__(self, url):
        self.url, self.commits, self.faults, self.sent = url, {}, [], 0

    def commit(self, files):
        self.main = f"{len(self.commits):040x}"
        self.commits[self.main] = files

    def __call__(self, request):
        address = urlsplit(request.path)
        found = re.fullmatch(r"(?:/api)?/datasets/me/speech(?:/(\w+)/([^/]+)/?(.*))?", unquote(address.path))
        if not found:
            return request.reply(status=401, X_Error_Code="RepoNotFound")
        revision = self.main if found[2] in (None, "main") else found[2]
        if revision not in self.commits:
            return request.reply(status=404, X_Error_Code="RevisionNotFound")
        files, path = self.commits[revision], found[3]
        if found[1] == "tree":
            return self._tree(
                request, files, path, "true" in address.query.lower().partition("recursive=")[2][:4]
            )
        if found[1] != "resolve":
            return request.reply(json.dumps({"id": "me/speech", "sha": revision}).encode())
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return request.reply(status=401, X_Error_Code="GatedRepo")
        if path not in files:
            return request.reply(status=404, X_Error_Code="EntryNotFound")
        if self.faults:
            return self.faults.pop(0)(request, files[path])
        self.sent += len(ranged(request, files[path]))
        return None

    def _tree(self, request, files, path, recursive):
        top = f"{path}/" * bool(path)
        names = [
            name for name in files if name.startswith(top) and (recursive or "/" not in name[len(top) :])
        ]
        rows = [
            {"type": "file", "path": n, "size": len(files[n]), "oid": hashlib.sha1(files[n]).hexdigest()}
            for n in names
        ]
        request.reply(json.dumps(rows).encode())
