"""The whole job for a list of configs: check access, skip what is published, build the rest, publish it."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock

from ..environment import Environment, cache_folder, expected, on_zerogpu
from ..errors import BuildError, ConfigError, StoreError, UnreachableError
from ..events import Listener, Log
from ..format.manifest import BuildKey, Manifest, digest
from ..hub import requests
from ..store import Store
from ..store.graphs import GraphCache
from .builders import Builder, ConfigBuilder, Prepared
from .checks.estimate import Account
from .request import AlreadyPublished, Executor
from .state import State, lost_matches, state_of
from .workers import claims

if TYPE_CHECKING:
    from ..config import Config


class UnpublishedError(StoreError):
    """A finished build could not be published. It waits in `folder`."""

    def __init__(self, cause: StoreError, built: Manifest, folder: Path) -> None:
        super().__init__(f"{cause} The build is kept, and the next run publishes it without compiling.")
        self.built = built
        self.folder = folder


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["published", "skipped", "failed"]
    error: str | None = None
    manifest: Manifest | None = None
    location: str | None = None
    """The package's folder, or the URL of the commit."""
    is_unreachable: bool = False
    """Whether it failed only because the Hub did not answer."""


def run(
    configs: Iterable[Config],
    store: Store,
    listener: Listener,
    *,
    force: bool = False,
    max_autotune: bool = False,
    stock: bool = False,
    executor: Executor | None = None,
    account: Account = "pro",
    started: datetime | None = None,
) -> Iterator[Result]:
    """Without an `executor`, builds run in this process. `account` is whose quota ZeroGPU charges.

    With `force`, graphs from before the run are compiled anew. A run that has paused says when it `started`.
    """
    started = started or datetime.now(timezone.utc)
    if stock:
        require_model_repo(store)
    for config in configs:
        log, build_key = Log(config.name, listener), config.build_key(max_autotune, stock)
        try:
            with requests.on_rate_limit(log.progress), _tracking_the_worker(store, log):
                builder = ConfigBuilder(config, build_key, executor, force, account)
                result = build_and_publish(build_key, expected(), builder, store, force, log, started)
        except Exception as error:  # noqa: BLE001  One config's failure must not stop the others.
            is_unreachable = isinstance(error, UnreachableError)
            result = Result(config.name, "failed", log.failure(error), is_unreachable=is_unreachable)
        yield result


def build_and_publish(
    build_key: BuildKey,
    environment: Environment,
    builder: Builder[Prepared],
    store: Store,
    force: bool,
    log: Log,
    started: datetime | None = None,
) -> Result:
    """Build and publish one package, unless the store has it."""
    with _build_folder(build_key, environment) as folder:
        listing, built = store.listing(), _finished_build(folder)
        if built and state_of(build_key, listing, built.environment).manifest == built:
            shutil.rmtree(folder)  # its upload did arrive, although it seemed to fail
            built = None
        current = state_of(build_key, listing, environment)
        if current.status == "published" and not force and built is None:
            return _skipped(current, environment, store, log)
        if current.reason:
            log.info(f"stale: {current.reason}")
        _require_no_worse(current.manifest, build_key)
        store.check_writable()

        if built:
            log.info("an earlier run built this package and could not publish it")
        else:
            since = (started or datetime.now(timezone.utc)) if force else None
            prepared = builder.prepare(folder, GraphCache(store, listing, since), log)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            outcome = builder.build(prepared, log)
            if isinstance(outcome, AlreadyPublished):
                return _skipped(state_of(build_key, listing, expected()), expected(), store, log)
            _finalize(built := outcome, current.manifest, folder, log)

        location = _publish(built, folder, store, log)
        shutil.rmtree(folder)
    return Result(build_key.name, "published", "\n".join(built.failures) or None, built, location)


def require_model_repo(store: Store) -> None:
    if not str(store).startswith("models/"):
        raise ConfigError(
            f"The stock loaders read model repos only, and {store} is none. Publish to models/owner/name."
        )


def is_kept(build_key: BuildKey) -> bool:
    """Whether a finished build waits on this machine for its upload."""
    return _finished_build(_folder_for(build_key, expected())) is not None


def kept_names() -> list[str]:
    """The names of all such builds, whatever their configs are."""
    folders = filter(Path.is_dir, (cache_folder() / "builds").glob("*"))
    return sorted({built.name for built in map(_finished_build, folders) if built})


def _folder_for(build_key: BuildKey, environment: Environment) -> Path:
    machine = environment.torch if on_zerogpu() else environment.variant  # which GPU comes is not known yet
    return cache_folder() / "builds" / digest([build_key.model_dump(), machine])[:24]


@contextmanager
def _build_folder(build_key: BuildKey, environment: Environment) -> Iterator[Path]:
    """A finished build stays there until it is published, so a failed upload costs no second compile."""
    folder = _folder_for(build_key, environment)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        try:
            yield folder
        finally:
            if _finished_build(folder) is None:
                shutil.rmtree(folder, ignore_errors=True)


def _finalize(built: Manifest, published: Manifest | None, folder: Path, log: Log) -> None:
    for loss in lost_matches(published, built) if published else ():
        log.warning(loss)
    (folder / "build.log").write_text(log.text(), encoding="utf-8")
    built.write(folder)  # last, since it marks the build as finished


def _skipped(current: State, environment: Environment, store: Store, log: Log) -> Result:
    log.info(f"skipped: {environment.variant} is already published in {store}")
    return Result(current.name, "skipped", manifest=current.manifest)


@contextmanager
def _tracking_the_worker(store: Store, log: Log) -> Iterator[None]:
    if on_zerogpu():
        claims.recall(store.listing())
    yield
    try:
        claims.record(store)
    except StoreError as error:
        log.warning(f"a restart will forget which GPU the workers have. {error}")


def _finished_build(folder: Path) -> Manifest | None:
    try:
        return Manifest.read_complete(folder)
    except StoreError:
        return None


def _publish(built: Manifest, folder: Path, store: Store, log: Log) -> str:
    try:
        with log.stage(f"publish to {store}"):
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            log.progress(f"uploading {size / 1e6:.1f} MB")
            # A build takes minutes, and a worker may have had other hardware than expected: look again.
            _require_no_worse(state_of(built, store.listing(), built.environment).manifest, built)
            location = store.publish(folder, built)
    except StoreError as error:
        raise UnpublishedError(error, built, folder) from error
    except BuildError:
        shutil.rmtree(folder)
        raise
    log.info(f"published {location}")
    if built.failures:
        log.warning("the blocks that did not compile will run eager, and the next run tries them again")
    return location


def _require_no_worse(published: Manifest | None, new: BuildKey) -> None:
    if published is None:
        return
    if (published.weights, new.weights) == ("real", "random"):
        raise BuildError(
            f"{published.folder} was verified on real weights, and one on random weights must not replace "
            "it. Choose another destination."
        )
    if isinstance(new, Manifest) and new.failures and not published.failures:
        raise BuildError(f"{new.failures[0]} The complete package that is published stays as it is.")
