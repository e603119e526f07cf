"""A store in a dataset or model repo on the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import (  # type: ignore[attr-defined]
    HfHubHTTPError,
    HTTPError,  # of httpx or httpx2, whichever this client uses
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from .. import manifest
from ..errors import ConfigError, StoreError, summary
from ..events import redact
from ..links import parse_repo
from ..manifest import Manifest
from . import card
from .base import Snapshot

_TIMEOUT_SECONDS = 30
_COMMIT_ATTEMPTS = 5
_TOKEN_CURE = "Set HF_TOKEN to a token that has this access, or run `hf auth login`."


class HubStore:
    def __init__(self, location: str, token: str | None = None) -> None:
        repo = parse_repo(location)
        if repo is None or repo.kind == "space":
            raise ConfigError(
                f"{redact(location)!r} is neither a Hub repo nor a folder. Write a dataset repo as "
                "owner/name, a model repo as models/owner/name, and start a folder with ./ or /."
            )
        self._repo = repo.id
        self._kind = repo.kind or "dataset"
        self._revision = repo.revision
        self._token = token
        self._api = HfApi(token=token, library_name="aotpress")

    def __str__(self) -> str:
        return self._repo if self._kind == "dataset" else f"models/{self._repo}"

    def snapshot(self, revision: str | None = None) -> Snapshot | None:
        with self._explained("read"):
            try:
                commit, files = self._listing(revision or self._revision)
            except RepositoryNotFoundError as error:
                # The client also raises this for a token that was refused, which says nothing about the repo.
                if error.response.status_code == 404 or not self._has_token():
                    return None
                raise
        paths = (path.split("/") for path in files)
        packages = frozenset((path[0], path[1]) for path in paths if path[2:] == [manifest.FILE])
        return Snapshot(packages, partial(self._fetch, commit))

    def check_writable(self) -> None:
        if self._revision:
            raise StoreError(
                f"The link names the revision {self._revision}, and packages go to main. Write {self}."
            )
        if not self._has_token():
            raise StoreError(f"Publishing to {self} needs write access, and there is no token. {_TOKEN_CURE}")
        with self._explained("write to"):
            try:
                self._api.auth_check(self._repo, repo_type=self._kind, write=True)
            except RepositoryNotFoundError as error:
                if error.response.status_code != 404:  # a missing repo is for `create` to judge
                    raise

    def create(self) -> None:
        with self._explained("create"):
            self._api.create_repo(self._repo, repo_type=self._kind, exist_ok=True)
        with self._explained("write to"):  # `exist_ok` hides a refusal
            self._api.auth_check(self._repo, repo_type=self._kind, write=True)

    def publish(self, package: Path, built: Manifest) -> str:
        self.create()
        with self._explained("write to"):
            for _ in range(_COMMIT_ATTEMPTS - 1):
                try:
                    return self._commit(package, built)
                except HfHubHTTPError as error:
                    if error.response.status_code != 412:  # 412: someone else committed first
                        raise
            return self._commit(package, built)

    def _commit(self, package: Path, built: Manifest) -> str:
        parent, files = self._listing(None)
        text = self._fetch(parent, card.FILE).read_text(encoding="utf-8") if card.FILE in files else None
        new = {
            f"{built.folder}/{path.relative_to(package).as_posix()}": path
            for path in sorted(package.rglob("*"))
            if path.is_file()
        }
        outdated = [path for path in files if path.startswith(f"{built.folder}/") and path not in new]
        commit = self._api.create_commit(
            self._repo,
            [
                *(CommitOperationAdd(path, source) for path, source in new.items()),
                *(CommitOperationDelete(path) for path in outdated),
                CommitOperationAdd(card.FILE, card.updated(text, built, str(self)).encode()),
            ],
            commit_message=f"Publish {built.folder}",
            repo_type=self._kind,
            parent_commit=parent,
        )
        return commit.commit_url

    def _listing(self, revision: str | None) -> tuple[str | None, list[str]]:
        info: Any = self._api.repo_info(
            self._repo, repo_type=self._kind, revision=revision, timeout=_TIMEOUT_SECONDS
        )
        return info.sha, [file.rfilename for file in info.siblings or ()]

    def _fetch(self, commit: str | None, path: str) -> Path:
        """Always by commit: asked for a branch, the client answers an outage with whatever it has cached."""
        with self._explained(f"download {path} from"):
            return Path(self._api.hf_hub_download(self._repo, path, repo_type=self._kind, revision=commit))

    def _has_token(self) -> bool:
        return bool(self._token or get_token())

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (HTTPError, OSError) as error:
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            if isinstance(error, RevisionNotFoundError):
                cause = "it has no such revision. Name a branch, tag or commit of the repo."
            elif status in (401, 403, 404):
                cause = f"the Hub answered {status}. Check the name. {_TOKEN_CURE}"
            elif status:
                cause = f"the Hub answered {status}. Try again later."
            else:
                cause = f"{redact(summary(error))}. Check the connection to the Hub, and try again."
            raise StoreError(f"Cannot {action} the {self._kind} repo {self._repo}: {cause}") from error
