"""A web server on 127.0.0.1 that serves files well or badly, as the first part of the path says."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        manner, _, name = urlsplit(self.path).path.lstrip("/").partition("/")
        self.server.seen.append((manner, name, self.headers))
        self.body = self.server.files.get(name)
        self.start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if manner.isdecimal():
            self.reply(int(manner), b"no")
        elif self.body is None:
            self.reply(404, b"no")
        else:
            getattr(self, manner)()

    def reply(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def good(self, sent=None):
        size = len(self.body)
        if self.start >= size:
            self.reply(416, b"")
        elif self.start:
            span = {"Content-Range": f"bytes {self.start}-{size - 1}/{size}"}
            self.reply(206, self.body[self.start :], span, sent)
        else:
            self.reply(200, self.body, sent=sent)

    def flaky(self):
        self.good(sent=100_000)

    def half(self):
        self.reply(200, self.body, sent=len(self.body) // 2)

    def rangeless(self):
        self.reply(200, self.body)

    def html(self):
        self.reply(200, b"\n<!DOCTYPE html><html>Please sign in</html>")

    def wrong(self):
        self.reply(200, self.body[::-1])

    def huge(self):
        self.reply(200, self.body[:100_000], {"Content-Length": 10**12})

    def empty(self):
        self.reply(200, b"")

    def encoded(self):
        self.reply(200, self.body, {"Content-Encoding": "gzip"})

    def moved(self):
        self.reply(302, b"", {"Location": self.path.replace("/moved/", "/good/")})

    def busy(self):
        if len(self.server.seen) == 1:
            self.reply(503, b"no", {"Retry-After": 7})
        else:
            self.good()

    def hangup(self):
        self.close_connection = True

    def silent(self):
        self.server.stopping.wait()

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(files):
    """Yields the server, with its `url`, and `seen`: the manner, name and headers of each request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.seen, server.stopping = files, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
