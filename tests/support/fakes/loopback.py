"""A small HTTP server on the loopback interface, for the real clients to talk to."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


def route(methods, pattern):
    def mark(handler):
        handler.route = (methods.split(), re.compile(pattern))
        return handler

    return mark


class Server:
    """Subclasses mark their methods with `route`. A test may set `intercept` to answer in their place."""

    def __init__(self):
        self.requests = []
        self.intercept = None
        self._lock = threading.RLock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, request):
        for handler in (each for cls in type(self).__mro__ for each in vars(cls).values()):
            methods, pattern = getattr(handler, "route", ((), None))
            if request.method in methods and (match := pattern.fullmatch(request.path)):
                with self._lock:
                    return handler(self, request, **match.groupdict())
        return Reply(404, {"error": f"no route for {request.method} {request.path}"})

    def _handler(self):
        server = self

        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                url = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(self.command, unquote(url.path), parse_qs(url.query), self.headers, body)
                server.requests.append(request)
                reply = (server.intercept and server.intercept(request)) or server.answer(request)
                content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
                self.send_response(reply.status)
                kind = "application/octet-stream" if isinstance(reply.body, bytes) else "application/json"
                headers = {"Content-Length": len(content), "Content-Type": kind, **reply.headers}
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            def handle(self):
                with suppress(ConnectionError):  # the client was killed, or has stopped waiting
                    super().handle()

            do_GET = do_HEAD = do_POST = do_PUT = serve

            def log_message(self, *_):
                pass

        return Handler
