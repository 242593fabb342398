"""Just enough of S3 behind a link of a set speed. An emulator would take more CPU than what is being measured."""

import contextlib
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

PIECE = 1 << 20
SLACK_SECONDS = 0.01
"""Lets the link make up for a sleep that ran over."""


class Link:
    rate, keep = float("inf"), True
    _free_at, _lock = 0.0, threading.Lock()

    @classmethod
    def carry(cls, length):
        """Gives the lengths of the pieces, each when it is due."""
        for at in range(0, length, PIECE):
            piece = min(PIECE, length - at)
            with cls._lock:
                due = cls._free_at = max(cls._free_at, time.monotonic() - SLACK_SECONDS) + piece / cls.rate
            time.sleep(max(0, due - time.monotonic()))
            yield piece


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def parse_request(self):
        if parsed := super().parse_request():
            url = urlsplit(self.path)
            self.file = Path(url.path.replace("/", "_"))
            self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        return parsed

    def do_PATCH(self):
        Link.rate, Link.keep = float(self.query["rate"]), self.query["keep"] == "True"
        self.answer()

    def do_PUT(self):
        number = self.query.get("partNumber")
        part = self.file.with_suffix(f".{int(number):05}") if number else self.file
        with part.open("wb") if Link.keep else contextlib.nullcontext() as file:
            for piece in Link.carry(int(self.headers["Content-Length"])):
                data = self.rfile.read(piece)
                if file:
                    file.write(data)
        self.answer()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        for part in sorted(Path().glob(f"{self.file}.*")):
            with self.file.open("ab") as whole, part.open("rb") as source:
                shutil.copyfileobj(source, whole)
            part.unlink()
        self.answer(b"<Result><UploadId>1</UploadId></Result>")

    def do_GET(self):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        length = min(last + 1, self.file.stat().st_size) - first
        self.answer(status=206, length=length)
        with self.file.open("rb") as file:
            file.seek(first)
            for piece in Link.carry(length):
                self.wfile.write(file.read(piece))

    def answer(self, body=b"", status=200, length=0):
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
