"""Keeps visitors inside the Hub's frame. Only there does a request get their ZeroGPU token."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from . import access


class FrameMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._app
        if scope["type"] == "http" and scope["path"] == "/":
            request = Request(scope)
            is_bare = request.headers.get("sec-fetch-dest") == "document"  # a frame says `iframe`
            if is_bare and str(request.url.hostname).endswith(".hf.space"):
                query = f"?{request.url.query}" if request.url.query else ""
                respond = RedirectResponse(f"https://huggingface.co/spaces/{access.space()}{query}")
        await respond(scope, receive, send)
