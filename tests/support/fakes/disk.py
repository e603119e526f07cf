"""A Space's disk: the filesystem shows terabytes, and the Space is ended when its files pass a cap."""

import os
import shutil
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import constants, hf_hub_download

from aotpress.sources.downloads import checkpoints


class SpaceEnded(BaseException):
    pass


class FakeDisk:
    """Each download grows, as a sparse file, to the size that the Hub lists. It starts empty."""

    def __init__(self, hub, monkeypatch, cap=150e9):
        self.peak = 0
        self.downloaded = 0
        self._hub, self._cap = hub, cap
        self._lock = threading.Lock()
        (scratch := Path(constants.HF_HUB_CACHE).with_name("scratch")).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        monkeypatch.setattr(constants, "HF_XET_CACHE", str(scratch / "xet"))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4e12))
        monkeypatch.setattr(checkpoints, "hf_hub_download", self._download)

    def _download(self, repo, path, **options):
        file = hf_hub_download(repo, path, **options)
        if size := self._hub.sizes.get((repo, path)):
            with self._lock:
                os.truncate(file, size)
                self.downloaded += size
                blobs = Path(constants.HF_HUB_CACHE).glob("*/blobs/*")
                self.peak = max(self.peak, sum(each.stat().st_size for each in blobs if each.name.isalnum()))
        if self.peak > self._cap:
            raise SpaceEnded
        return file
