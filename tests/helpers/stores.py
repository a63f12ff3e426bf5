"""An object store on the loopback address, and fsspec's file systems for it."""

import contextlib
import http.client
import http.server
import itertools
import json
import threading
import urllib.parse

import fsspec
from fsspec.spec import AbstractBufferedFile


class StoreError(Exception):
    """As with real clients, it is no `OSError`."""


class Bucket(fsspec.AbstractFileSystem):
    """bucket://PORT/key. It has no folders, no rename and no copy."""

    protocol = "bucket"

    def request(self, method, path, body=None, **headers):
        port, _, key = self._strip_protocol(path).partition("/")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
            connection.request(method, "/" + urllib.parse.quote(key), body, headers)
            reply = connection.getresponse()
            content = reply.read()
        if reply.status != 200:
            raise {404: FileNotFoundError, 412: FileExistsError}.get(reply.status, StoreError)(path)
        return content

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        port, entries = path.partition("/")[0], {}
        for key, (size, generation) in json.loads(self.request("LIST", port)).items():
            name = f"{port}/{key}"
            child, is_deeper, _ = name.removeprefix(f"{path}/").partition("/")
            if name == path or (name.startswith(f"{path}/") and not is_deeper):
                entries[name] = {"type": "file", "size": size, "generation": generation}
            elif name.startswith(f"{path}/"):
                entries[f"{path}/{child}"] = {"type": "directory", "size": 0}
        if not entries:
            raise FileNotFoundError(path)
        return [{"name": name, **entries[name]} for name in entries] if detail else list(entries)

    def info(self, path, **_):
        path, first = self._strip_protocol(path), self.ls(path)[0]
        return first if first["name"] == path else {"name": path, "type": "directory", "size": 0}

    def cat_file(self, path, start=None, end=None, **_):
        return self.request("GET", path)[start:end]

    def pipe_file(self, path, value, mode="overwrite", **_):
        self.request("PUT", path, value, Mode=mode)

    def rm_file(self, path):
        self.request("DELETE", path)

    def _open(self, path, mode="rb", **_):
        return _Upload(self, path, mode, block_size=64)


class CopyingBucket(Bucket):
    protocol = "copying"

    def cp_file(self, source, target, **_):
        self.request("COPY", source, self._strip_protocol(target).partition("/")[2])


class _Upload(AbstractBufferedFile):
    """The parts that arrived become an object when it is closed, even after a failure."""

    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        if not final:
            self.fs.request("PART", self.path)
        self.parts.append(self.buffer.getvalue())
        if final:
            self.fs.pipe_file(self.path, b"".join(self.parts))


for system in (Bucket, CopyingBucket):
    fsspec.register_implementation(system.protocol, system, clobber=True)


@contextlib.contextmanager
def object_store():
    """A server with `objects`. Its `fault(method, key)` may say when a request is to fail.

    That is "before" it has any effect, or "after", as when the reply is lost.
    """
    generations, turn = itertools.count(1), threading.Lock()

    def act(method, key, body, mode):
        objects = server.objects
        if method == "LIST":
            listing = {key: (len(data), number) for key, (data, number) in objects.items()}
            return 200, json.dumps(listing).encode()
        if method == "PUT":
            if mode == "create" and key in objects:
                return 412, b""
            objects[key] = body, next(generations)
        elif method != "PART" and key not in objects:
            return 404, b""
        elif method == "GET":
            return 200, objects[key][0]
        elif method == "COPY":
            objects[body.decode()] = objects[key][0], next(generations)
        elif method == "DELETE":
            del objects[key]
        return 200, b""

    class Handler(http.server.BaseHTTPRequestHandler):
        wbufsize = -1

        def do_GET(self):
            key = urllib.parse.unquote(self.path[1:])
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = server.fault(self.command, key)
            if fault != "before":
                with turn:
                    status, content = act(self.command, key, body, self.headers.get("Mode"))
            if fault:
                status, content = 500, b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_LIST = do_PUT = do_PART = do_COPY = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.HTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.fault = {}, lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
