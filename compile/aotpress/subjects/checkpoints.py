"""Getting a checkpoint onto the disk, before any GPU time is spent."""

from __future__ import annotations

import json
import re
import shutil
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, hf_hub_download, scan_cache_dir
from huggingface_hub.errors import HfHubHTTPError, HTTPError  # type: ignore[attr-defined]
from tqdm import tqdm

from ..config import Config
from ..environment import cache_folder
from ..errors import SetupError, summary
from ..events import Log, Stop
from ..links import is_folder

INDEX = "model_index.json"

_DATA = re.compile(r".*\.(json|txt|model|jinja|tiktoken)")
_WEIGHTS = re.compile(r"[\w-]+\.(safetensors|bin)")  # a second dot marks a variant, like `.fp16`
_SPARE_BYTES = 2e9
_PARALLEL_DOWNLOADS = 8

Chooser = Callable[[Collection[str]], list[str]]
"""From all of a repo's files to those that are needed."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    commit: str | None = None

    def home(self, component: str) -> Path:
        """Old repos keep their components at the top."""
        return self.folder / component if (self.folder / component).is_dir() else self.folder


class Downloader:
    """Fetches what one config needs. When the disk is short, what it fetched for others makes room."""

    def __init__(self, config: Config, log: Log) -> None:
        self._config = config
        self._log = log
        self._needed: set[str] = set()
        self._ledger = cache_folder() / "downloads.json"

    def fetch(self, model: str, revision: str | None, choose: Chooser) -> Checkpoint:
        if is_folder(model):
            if not (folder := self._config.path(model)).is_dir():
                raise SetupError(
                    f"The model folder {model} does not exist. Its path is relative to the config."
                )
            return Checkpoint(folder)
        try:
            with self._log.stage(f"download {model}"):
                return self._download(model, revision, choose)
        except (HTTPError, OSError, ValueError) as error:
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            if status in (401, 403, 404):
                raise SetupError(
                    f"Cannot download {model}: the Hub answered {status}. Check the id. If the model is "
                    "gated or private, accept its terms on the Hub and set HF_TOKEN."
                ) from error
            raise SetupError(
                f"Cannot download {model} ({summary(error)}). Check the id and the connection."
            ) from error

    def _download(self, model: str, revision: str | None, choose: Chooser) -> Checkpoint:
        info = HfApi().model_info(model, revision=revision, files_metadata=True, timeout=30)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        files, commit = choose(sizes), str(info.sha)
        folder = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots", commit)
        self._needed.add(commit)
        if missing := [file for file in files if not (folder / file).exists()]:
            self._make_room(model, size := sum(sizes[file] for file in missing))
            if not folder.exists():  # what the user had downloaded is never ours to evict
                self._record([*self._fetched(), commit])
            self._transfer(partial(hf_hub_download, model, revision=commit), missing, size)
        return Checkpoint(folder, commit)

    def _transfer(self, download: Callable[..., object], files: list[str], size: int) -> None:
        chunks: list[float] = []
        abandoned = threading.Event()

        class Meter(tqdm):  # type: ignore[misc]
            def __init__(self, **_: object) -> None:
                super().__init__(disable=True)

            def update(self, n: float) -> None:
                if abandoned.is_set():
                    raise Stop
                chunks.append(n)

            def update_transfer(self, n: float) -> None:
                """Without this method, Xet reports each byte twice."""

            set_transfer_postfix_str = tqdm.set_postfix_str

        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            futures = [pool.submit(download, file, tqdm_class=Meter) for file in files]
            while wait(futures, timeout=1).not_done:
                self._log.progress(f"{sum(chunks) / 1e6:,.0f} of {size / 1e6:,.0f} MB")
            for future in futures:
                future.result()
        finally:
            abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _make_room(self, model: str, size: int) -> None:
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        while (free := shutil.disk_usage(cache).free) < size + _SPARE_BYTES:
            oldest = next((commit for commit in self._fetched() if commit not in self._needed), None)
            if oldest is None:
                raise SetupError(
                    f"{model} needs {(size + _SPARE_BYTES) / 1e9:.0f} GB of disk, and {free / 1e9:.0f} GB is "
                    "free. Free some, or point HF_HOME at a larger disk."
                )
            eviction = scan_cache_dir(cache).delete_revisions(oldest)
            self._log.info(f"removing an earlier download to free {eviction.expected_freed_size_str}")
            eviction.execute()
            self._record([commit for commit in self._fetched() if commit != oldest])

    def _fetched(self) -> list[str]:
        try:
            return list(json.loads(self._ledger.read_bytes()))
        except (OSError, ValueError):
            return []

    def _record(self, commits: list[str]) -> None:
        self._ledger.parent.mkdir(parents=True, exist_ok=True)
        self._ledger.write_text(json.dumps(commits))


def model_files(files: Collection[str], folders: Collection[str], weights: bool) -> list[str]:
    """What `from_pretrained` reads in these folders, without duplicates of the weights in other formats."""
    chosen = []
    for folder in folders:
        names = {
            file: PurePosixPath(file).name
            for file in files
            if PurePosixPath(file).parent == PurePosixPath(folder)
        }
        chosen += [file for file, name in names.items() if _DATA.fullmatch(name)]
        tensors = [file for file, name in names.items() if weights and _WEIGHTS.fullmatch(name)]
        chosen += [file for file in tensors if file.endswith(".safetensors")] or tensors
    return chosen


def pipeline_files(files: Collection[str], weights: bool, without: Collection[str] = ()) -> list[str]:
    """`without` names components whose weights come from elsewhere."""
    if INDEX not in files:
        return []
    folders = {file.partition("/")[0] for file in files if re.fullmatch(r"[^/]+/[^/]*config\.json", file)}
    # Beside folders of components, weights at the top are a copy for other tools.
    top = model_files(files, [""], weights and not folders)
    return top + [
        file for each in folders for file in model_files(files, [each], weights and each not in without)
    ]
