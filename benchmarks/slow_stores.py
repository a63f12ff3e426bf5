"""Two stores on this machine that take 30 ms to answer, for `porting.py`."""

import contextlib
import http.server
import os
import re
import threading
import time

import fsspec

LATENCY = 0.03


class SlowFileSystem(fsspec.AbstractFileSystem):
    """Local files at `slow://`. As with gcsfs and s3fs, a range comes without a version."""

    protocol = "slow"

    def info(self, path, **options):
        time.sleep(LATENCY)
        status = os.stat(path)
        return {"name": path, "type": "file", "size": status.st_size, "mtime": status.st_mtime}

    def cat_file(self, path, start=None, end=None, **options):
        time.sleep(LATENCY)
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)


fsspec.register_implementation("slow", SlowFileSystem)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def slow_urls(path):
    """A file's URL in each store, by the store's description."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            time.sleep(LATENCY)
            if self.path != f"/{path.name}":
                self.send_error(404)
                return
            size = path.stat().st_size
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            last = min(last, size - 1)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
            self.send_header("Content-Length", last + 1 - first)
            self.send_header("ETag", '"1"')
            self.end_headers()
            with open(path, "rb") as file:
                self.connection.sendfile(file, first, last + 1 - first)

        def log_message(self, *arguments):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "an HTTP server": f"http://127.0.0.1:{server.server_port}/{path.name}",
                "an object store": f"slow://{path.resolve()}",
            }
        finally:
            server.shutdown()
