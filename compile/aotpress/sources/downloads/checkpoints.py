"""Getting a checkpoint onto the disk: its config files at once, and the rest when that is known to fit."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from huggingface_hub import HfApi, constants, hf_hub_download
from torch import nn
from tqdm import tqdm

from ...config import Config
from ...errors import SetupError, StoreError
from ...events import Log, Stop
from ...hub import disk, requests
from ...hub.links import is_folder
from . import eviction
from .weight_files import weight_files

_DATA = re.compile(r".*\.(json|txt|model|jinja|tiktoken)")
_PARALLEL_DOWNLOADS = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """A local folder, or a repo at one commit, whose folder is in the Hub's cache."""

    model: str
    folder: Path
    commit: str | None = None
    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The size of each of the repo's files."""

    def names(self, subfolder: str) -> list[str]:
        """The names of the files in it, whether they are downloaded or not."""
        if self.commit is None:
            return [path.name for path in (self.folder / subfolder).glob("*") if path.is_file()]
        return [
            path.name for path in map(PurePosixPath, self.sizes) if path.parent == PurePosixPath(subfolder)
        ]

    def subfolder(self, component: str) -> str:
        """Old repos keep their components at the top."""
        return component if self.names(component) else ""

    def component_folder(self, component: str) -> Path:
        return self.folder / self.subfolder(component)


class Downloader:
    """Collects the files that one config needs."""

    def __init__(self, config: Config, log: Log) -> None:
        self._config = config
        self._log = log
        self._wanted: dict[Checkpoint, set[str]] = {}

    @property
    def size(self) -> int:
        """The size of all those files, in bytes."""
        return sum(repo.sizes[file] for repo, files in self._wanted.items() for file in files)

    def capacity(self) -> float:
        """How large `size` may be on this machine, if earlier downloads make room."""
        present = self.size - self._missing_bytes()
        return disk.free_for_downloads() + eviction.evictable_bytes(self._commits()) + present

    def open(self, model: str, revision: str | None) -> Checkpoint:
        if is_folder(model):
            if not (folder := self._config.path(model)).is_dir():
                raise SetupError(
                    f"The model folder {model} does not exist. Its path is relative to the config."
                )
            return Checkpoint(model, folder)
        listing = partial(HfApi().model_info, model, revision=revision, files_metadata=True)
        info = _call(model, partial(listing, timeout=requests.timeout()))
        sizes, commit = {file.rfilename: file.size or 0 for file in info.siblings or ()}, str(info.sha)
        folder = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots", commit)
        if not folder.exists():
            eviction.record_download(commit)
        return Checkpoint(model, folder, commit, sizes)

    def want(self, repo: Checkpoint, subfolder: str, names: Iterable[str]) -> None:
        """`finish` downloads them."""
        if repo.commit:
            self._wanted.setdefault(repo, set()).update(str(PurePosixPath(subfolder, each)) for each in names)

    def fetch(self, repo: Checkpoint, subfolder: str, name: str) -> Path:
        """A small file, at once."""
        path = str(PurePosixPath(subfolder, name))
        if path in repo.sizes:
            self.want(repo, subfolder, [name])
            if not (repo.folder / path).exists():
                _call(repo.model, partial(hf_hub_download, repo.model, path, revision=repo.commit))
        return repo.folder / path

    def want_component(self, repo: Checkpoint, subfolder: str, weights_for: type | None) -> None:
        """What `from_pretrained` reads there, with that class's weights. The config files come at once."""
        names = repo.names(subfolder)
        self.want(repo, subfolder, filter(_DATA.fullmatch, names))
        if "config.json" in names:
            self.fetch(repo, subfolder, "config.json")
        if weights_for and issubclass(weights_for, nn.Module):
            if (found := weight_files(weights_for, names, partial(self.fetch, repo, subfolder))) is None:
                raise SetupError(
                    f"{repo.model} has no complete set of weights in `{subfolder or '.'}`. "
                    "Check the model and its revision."
                )
            self.want(repo, subfolder, found.names)

    def finish(self) -> None:
        if size := self._missing_bytes():
            eviction.make_room(size, self._commits(), self._log)
        for repo in self._wanted:
            if missing := self._missing(repo):
                with self._log.stage(f"download {repo.model}"):
                    _transfer(repo, missing, self._log)

    def _commits(self) -> set[str]:
        return {str(repo.commit) for repo in self._wanted}

    def _missing(self, repo: Checkpoint) -> list[str]:
        return sorted(file for file in self._wanted[repo] if not (repo.folder / file).exists())

    def _missing_bytes(self) -> int:
        return sum(repo.sizes[file] for repo in self._wanted for file in self._missing(repo))


def _transfer(repo: Checkpoint, files: list[str], log: Log) -> None:
    """File by file, because `snapshot_download` sleeps through a rate limit where nothing can show it, and
    answers a failed listing with the incomplete folder that it has cached.
    """
    chunks: list[float] = []
    delays: list[str] = []
    abandoned = threading.Event()

    def report(news: list[T], item: T) -> None:
        if abandoned.is_set():
            raise Stop
        news.append(item)

    class Meter(tqdm):  # type: ignore[misc]
        def __init__(self, **_: object) -> None:
            super().__init__(disable=True)

        def update(self, n: float) -> None:
            report(chunks, n)

        def update_transfer(self, n: float) -> None:
            """Without this method, Xet reports each byte twice."""

        set_transfer_postfix_str = tqdm.set_postfix_str

    def download(file: str) -> None:
        with requests.on_rate_limit(partial(report, delays)):
            _call(
                repo.model, partial(hf_hub_download, repo.model, file, revision=repo.commit, tqdm_class=Meter)
            )

    pool, size = ThreadPoolExecutor(_PARALLEL_DOWNLOADS), sum(repo.sizes[file] for file in files)
    try:
        futures = [pool.submit(download, file) for file in files]
        while wait(futures, timeout=1).not_done:
            log.progress(", ".join([_amount(sum(chunks), size), *delays[-1:]]))
            delays.clear()
        for future in futures:
            future.result()
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _amount(done: float, size: int) -> str:
    """A listing may leave out the sizes."""
    total = f" of {math.ceil(size / 1e6):,}" if done <= size else ""
    return f"{done / 1e6:,.0f}{total} MB"


def _call(model: str, request: Callable[[], T]) -> T:
    try:
        return requests.call(f"download {model}", request)
    except StoreError as error:
        if (status := requests.status(error.__cause__)) not in (401, 403, 404):
            raise SetupError(str(error)) from error
        raise SetupError(
            f"Cannot download {model}: the Hub answered {status}. Check the id. If the model is "
            "gated or private, accept its terms on the Hub and set HF_TOKEN."
        ) from error
