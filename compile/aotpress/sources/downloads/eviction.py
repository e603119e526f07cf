"""Makes room on the disk by removing checkpoints. Those that the user downloaded are never touched."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from ...environment import cache_folder
from ...events import Log
from ...hub import disk


def record_download(commit: str) -> None:
    _write([*_downloads(), commit])


def evictable_bytes(needed: Collection[str]) -> int:
    """`needed` are the commits that have to stay."""
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    present = {revision.commit_hash for repo in cache.repos for revision in repo.revisions}
    return cache.delete_revisions(*present.intersection(_downloads()).difference(needed)).expected_freed_size


def make_room(size: int, needed: Collection[str], log: Log) -> None:
    """The oldest download goes first."""
    for commit in [each for each in _downloads() if each not in needed]:
        if disk.free_for_downloads() >= size:
            return
        eviction = scan_cache_dir(constants.HF_HUB_CACHE).delete_revisions(commit)
        log.info(f"removing an earlier download to free {eviction.expected_freed_size / 1e9:.1f} GB")
        eviction.execute()
        _write([each for each in _downloads() if each != commit])


def _ledger() -> Path:
    return cache_folder() / "downloads.json"


def _downloads() -> list[str]:
    try:
        return list(dict.fromkeys(json.loads(_ledger().read_bytes())))
    except (OSError, ValueError):
        return []


def _write(commits: list[str]) -> None:
    _ledger().parent.mkdir(parents=True, exist_ok=True)
    _ledger().write_text(json.dumps(commits))
