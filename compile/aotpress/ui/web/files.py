"""Serves samples and logs. Gradio's own file route asks nobody who they are, so nothing goes through it."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from PIL import Image
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from ...config import model_files
from ...errors import StoreError
from ...store.base import RUNS
from ..auth.access import identify
from ..service import AppService
from ..store.cache import StoreState

_TYPES = {".png": "image/png", ".webp": "image/webp", ".mp4": "video/mp4", ".log": "text/plain"}
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "private, no-cache"}


def routes(service: AppService) -> list[Route]:
    def serve(request: Request) -> Response:
        caller, path = identify(request), request.path_params["path"]
        folder, _, rest = path.partition("/")
        if folder == "_configs" and (name := rest.removesuffix(".toml")) in (
            texts := service.config_texts(caller)
        ):
            return _text(texts[name])
        if path == "reference.md":
            return _text(_reference())
        if not service.may_read(caller):
            if service.visibility.now() is None:
                return PlainTextResponse("The store cannot be read now. Try again.", 503)
            return PlainTextResponse("The store is private. Sign in as a maintainer.", 403)
        if path == "run.log":
            return _text(service.runs.run.text(request.query_params.get("name")))
        if folder == RUNS and caller.is_maintainer and (log := _log(service, rest.removesuffix(".log"))):
            return _text(log)
        try:
            return _stored(service.cache.stored, path) or PlainTextResponse("There is no such file.", 404)
        except (StoreError, OSError, ValueError):
            return PlainTextResponse("The file cannot be read. Try again, or build the package again.", 502)

    return [Route("/files/{path:path}", serve)]


def _text(text: str) -> Response:
    return PlainTextResponse(text.encode(errors="replace"), headers=_HEADERS)


def _reference() -> str:
    """It is inside the package in a wheel, and beside it in a checkout, like the configs."""
    folder = next(iter(model_files().values())).parents[1]
    return (folder / "docs/reference/config.md").read_text(encoding="utf-8")


def _log(service: AppService, run: str) -> str | None:
    if run == service.runs.run.id:
        return service.runs.run.text()
    return next((each.log for each in service.history.records if each.id == run), None)


def _stored(stored: StoreState, path: str) -> Response | None:
    """Only what a manifest names, and logs."""
    if (listing := stored.listing) is None:
        return None
    known = [each.path for each in stored.failures]
    name, variant, *_ = *path.split("/"), ""
    if (name, variant) in listing.packages:
        known.append(f"{name}/{variant}/build.log")
        package = None if path in known else listing.complete_manifest(name, variant)
        if package and package.samples:
            samples = [
                f"{package.folder}/samples/{each}" for each in (package.samples.eager, package.samples.aoti)
            ]
            if path == f"{package.folder}/difference.png":
                picture = _difference(*map(listing.fetch, samples))
                return Response(picture, headers=_HEADERS, media_type="image/png")
            tried = package.tuning.pictures if package.tuning else ()
            known += [*samples, *(f"{package.folder}/samples/{each}" for each in tried)]
    if path in known and (kind := _TYPES.get(Path(path).suffix)):
        return FileResponse(listing.fetch(path), headers=_HEADERS, media_type=kind)
    return None


def _difference(eager: Path, compiled: Path) -> bytes:
    """Black where they agree, and white where they differ most."""
    first, second = (np.asarray(Image.open(each).convert("RGB"), np.float32) for each in (eager, compiled))
    gaps = np.abs(first - second).max(-1)
    picture = Image.fromarray((255 * np.sqrt(gaps / max(gaps.max(), 1))).astype(np.uint8))
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()
