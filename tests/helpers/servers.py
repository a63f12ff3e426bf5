"""A file server and a hub, on the loopback address."""

import contextlib
import email.utils
import hashlib
import http.server
import json
import re
import threading
import urllib.parse
from typing import NamedTuple

COMMIT = "1" * 40


class Request(NamedTuple):
    """`span` is the start and the stop of the range that it asks for, if any."""

    method: str
    path: str
    query: str
    span: tuple[int, int] | None


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


def reply_with(content, request, headers):
    if request.span is None:
        return Reply(200, headers, content)
    start, part = request.span[0], content[slice(*request.span)]
    if not part:
        return Reply(416, {"Content-Range": f"bytes */{len(content)}"})
    marked = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
    return Reply(206, {**headers, "Content-Range": marked}, part)


def files_in(folder):
    """Answers as a plain server does: with a file and its time, or a folder's page of links."""

    def answer(request):
        path = folder / urllib.parse.unquote(request.path).lstrip("/")
        if path.is_dir():
            links = [f'<a href="{x.name}{"/" * x.is_dir()}">' for x in path.iterdir()]
            return Reply(200, {"Content-Type": "text/html"}, "".join(links).encode())
        if not path.exists():
            return Reply(404, {})
        time = email.utils.formatdate(path.stat().st_mtime, usegmt=True)
        return reply_with(path.read_bytes(), request, {"Last-Modified": time})

    return answer


def models_in(folder):
    """Answers as the hub does. A model whose name starts with `mirrored` lists no files."""

    def answer(request):
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(.+))?", request.path)
        parts = listing or re.fullmatch(r"/(\w+/\w+)/resolve/([^/]+)/(.+)", request.path)
        if not parts or (listing and parts[1].startswith("org/mirrored")):
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        if parts[1] == "org/gated":
            return Reply(403, {"X-Error-Code": "GatedRepo"})
        if not (model := folder / parts[1]).exists():
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        if parts[2] not in (None, "main", COMMIT, "refs%2Fpr%2F1"):
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            paths = [x.relative_to(model).as_posix() for x in model.rglob("*") if x.is_file()]
            info = {"id": parts[1], "sha": COMMIT, "siblings": [{"rfilename": x} for x in paths]}
            return Reply(200, {}, json.dumps(info).encode())
        commit = COMMIT
        if parts[2] == "main" and (folder / "pushed").exists():
            # Someone has pushed to the branch since it was listed.
            model, commit = folder / "pushed", "2" * 40
        if not (model / parts[3]).is_file():
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (model / parts[3]).read_bytes()
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": commit}
        return reply_with(content, request, headers)

    return answer


@contextlib.contextmanager
def serving(answer):
    """A server that notes its `requests`. Its `fault(request, reply)` may give another reply."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            span = (int(asked[1]), int(asked[2]) + 1) if asked else None
            request = Request(self.command, path, query, span)
            server.requests.append(request)
            reply = answer(request)
            reply = server.fault(request, reply) or reply
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(reply.body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            """A client may hang up on a reply that it has no use for."""

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault = [], lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
