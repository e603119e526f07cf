"""A store in a dataset or model repo on the Hugging Face Hub."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.hf_api import RepoSibling

from ..errors import ConfigError, DamagedError, StoreError
from ..events import redact
from ..format import manifest
from ..format.manifest import Manifest, digest
from ..hub import client, requests
from ..hub.links import folder_cure, parse_repo
from . import card
from .base import (
    Listing,
    PackageId,
    Visibility,
    failure_log,
    metadata_files_in,
    missing,
    packages_in,
    require_complete,
    unfinished_folder,
)
from .folder import FolderStore

T = TypeVar("T")
_Files = Mapping[str, RepoSibling]


class HubStore:
    def __init__(self, location: str, token: str | None = None, private: bool = False) -> None:
        repo = parse_repo(location)
        if repo is None or repo.kind == "space":
            raise ConfigError(
                f"{redact(location)!r} is neither a Hub repo nor a folder. Write a dataset repo as "
                "owner/name, a model repo as models/owner/name, and start a folder with ./ or /."
                + folder_cure(location)
            )
        self.private = private
        self._repo = repo.id
        self._kind = repo.kind or "dataset"
        self._revision = repo.revision
        self._token = token
        self._api = HfApi(token=token, library_name="aotpress")

    def __str__(self) -> str:
        return self._repo if self._kind == "dataset" else f"models/{self._repo}"

    @property
    def address(self) -> str:
        return str(self)

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{'datasets/' * (self._kind == 'dataset')}{self._repo}"

    def listing(self, revision: str | None = None) -> Listing | None:
        info = self._call("read", partial(self._head, revision or self._revision))
        return self._listing(info, revision) if info else None

    def visibility(self) -> Visibility | None:
        info = self._call("read", partial(self._head, expand=["private", "gated"]))
        return _visibility(info) if info else None

    def fallback(self, revision: str | None) -> Listing | None:
        try:
            return FolderStore(self._cache / "snapshots" / self._pointer(revision).read_text()).listing()
        except OSError:
            return None

    def check_writable(self) -> None:
        def exists() -> bool:
            try:
                client.require_write_access(self._api, self._repo, self._kind)
            except RepositoryNotFoundError as error:
                if error.response.status_code != 404:
                    raise
                return False
            return True

        if self._revision:
            raise StoreError(
                f"The link names the revision {self._revision}, and packages go to main. Write {self}."
            )
        if not self._has_token():
            raise StoreError(
                f"Publishing to {self} needs write access, and there is no token. {requests.TOKEN_CURE}"
            )
        try:
            is_there = self._call("write to", exists)
        except StoreError as error:
            if requests.status(error.__cause__) == 403:
                self._require_right_to("write to", "the Hub answered 403, since ")
            raise
        if not is_there:
            self._require_right_to("create")
        self._require_privacy()

    def create(self) -> None:
        options: dict[str, Any] = {"repo_type": self._kind, "private": self.private or None, "exist_ok": True}
        self._call("create", partial(self._api.create_repo, self._repo, **options))
        self._require_privacy()
        # `exist_ok` hides a refusal.
        self._call("write to", partial(client.require_write_access, self._api, self._repo, self._kind))

    def publish(self, package: Path, built: Manifest) -> str:
        self.create()
        return self._call("write to", partial(self._commit, package, built))

    def write_file(self, path: str, content: bytes) -> None:
        self.create()
        self._call("write to", partial(self._commit_files, {path: content}, f"Add {path}", None))

    def add_file(self, path: str, content: bytes) -> bool:
        def commit() -> bool:
            files = _files(head := self._info(None))
            if path in files:  # perhaps from an attempt that seemed to fail
                return self._fetch(head.sha, files, path).read_bytes() == content
            self._commit_files({path: content}, f"Add {path}", head.sha)
            return True

        self.create()
        return self._call("write to", commit)

    def amend(self, files: Mapping[str, bytes | None]) -> bool:
        def commit() -> bool:
            if (head := self._head()) is not None:
                present = _files(head)
                changes = {path: each for path, each in files.items() if each is not None or path in present}
                self._commit_files(changes, f"Update {next(iter(files))}", None)
            return head is not None

        self._require_privacy()
        return self._call("write to", commit)

    def sign(self, content: bytes) -> str:
        return hmac.new((self._token or get_token() or "").encode(), content, "sha256").hexdigest()

    def remove(self, package: PackageId) -> None:
        def commit() -> None:
            files = _files(head := self._info(None))
            folder, stock = "/".join(package), ".".join(package)
            changes: dict[str, bytes | None] = {
                path: None
                for path in files
                if path.startswith((f"{folder}/", f"package/{stock}/")) or _is_stock_block(path, stock)
            }
            if changes and card.FILE in files:
                text = self._fetch(head.sha, files, card.FILE).read_bytes()
                changes[card.FILE] = card.without(text, folder)
            self._commit_files(changes, f"Delete {folder}", head.sha)

        self._call("write to", commit)

    def _commit_files(self, files: Mapping[str, bytes | None], message: str, parent: str | None) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationDelete(path) if content is None else CommitOperationAdd(path, content)
            for path, content in files.items()
        ]
        if operations:
            self._api.create_commit(
                self._repo, operations, commit_message=message, repo_type=self._kind, parent_commit=parent
            )

    def _require_right_to(self, action: str, answer: str = "") -> None:
        """As far as the Hub tells beforehand. The repo is created only when there is something to put in."""
        try:
            with requests.on_rate_limit(None):
                account = requests.call("check the token", self._api.whoami)
        except StoreError:
            return
        owners = [each["name"].lower() for each in (account, *(account.get("orgs") or ()))]
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            why = "the token may only read"
        elif (owner := self._repo.partition("/")[0]).lower() not in owners:
            why = f"the token is {account['name']}'s, who is no member of {owner}. Check the name"
        else:
            return
        raise StoreError(
            f"Cannot {action} the {self._kind} repo {self._repo}: {answer}{why}. {requests.TOKEN_CURE}"
        )

    def _head(self, revision: str | None = None, expand: list[Any] | None = None) -> Any:
        try:
            return self._info(revision, expand)
        except RepositoryNotFoundError as error:
            # The client also raises this for a token that was refused, which says nothing about the repo.
            if error.response.status_code == 404 or not self._has_token():
                return None
            raise

    def _listing(self, info: Any, revision: str | None) -> Listing:
        files, save_as_fallback = _files(info), partial(self._save_as_fallback, revision, info.sha)
        return Listing(
            packages_in(files),
            partial(self._fetch, info.sha, files),
            save_as_fallback,
            metadata_files_in(files),
            _visibility(info),
            partial(self._sha256, files),
            info.sha,
        )

    def _require_privacy(self) -> None:
        if self.private and (found := self.listing()) and found.visibility != "private":
            raise StoreError(
                f"{self} is public, and a private repo was asked for. "
                "Make it private in its settings, or choose another destination."
            )

    def _commit(self, package: Path, built: Manifest) -> str:
        """One commit on top of the head that it has read, so it never overwrites another publisher's."""
        head = self._info(None)
        files = _files(head)
        fetch = partial(self._fetch, head.sha, files)
        new = {
            _destination(path.relative_to(package), built): path
            for path in sorted(package.rglob("*"))
            if path.is_file()
        }
        require_complete(package, built)  # after the listing above, which is what gets committed
        ours = (f"{built.folder}/", *[f"package/{built.stock_variant}/"] * bool(built.stock))
        unfinished = f"{unfinished_folder(built.name, built.environment.variant)}/"
        outdated = [path for path in files if path.startswith((*ours, unfinished)) and path not in new]
        outdated += {failure_log(built.name, built.environment.variant)} & set(files)
        if not outdated and new.keys() <= set(files) and _holds(self._listing(head, None), built):
            return self._url(head.sha)  # an earlier attempt landed, whatever its reply said

        text = fetch(card.FILE).read_bytes() if card.FILE in files else None
        commit = self._api.create_commit(
            self._repo,
            [
                *(CommitOperationAdd(path, source) for path, source in new.items()),
                *(CommitOperationDelete(path) for path in outdated),
                CommitOperationAdd(card.FILE, card.updated(text, built, str(self))),
            ],
            commit_message=f"Publish {built.folder}",
            repo_type=self._kind,
            parent_commit=head.sha,
        )
        return commit.commit_url

    def _info(self, revision: str | None, expand: list[Any] | None = None) -> Any:
        """One request, however many files the repo has. With `expand`, it has those fields and no files."""
        return self._api.repo_info(
            self._repo,
            repo_type=self._kind,
            revision=revision,
            files_metadata=not expand,
            expand=expand,
            timeout=requests.timeout(),
        )

    def _fetch(self, commit: str, files: _Files, path: str) -> Path:
        """Always by commit: asked for a branch, the client answers an outage with whatever it has cached."""
        if path not in files:
            raise missing(path, self)
        if path.endswith(f"/{manifest.FILE}"):
            manifest.require_small(path, files[path].size or 0)
        download = partial(self._api.hf_hub_download, self._repo, path, repo_type=self._kind, revision=commit)
        return Path(self._call(f"download {path} from", download))

    def _sha256(self, files: _Files, path: str) -> str | None:
        if path not in files:
            raise missing(path, self)
        return lfs.sha256 if (lfs := files[path].lfs) else None

    def _save_as_fallback(self, revision: str | None, commit: str) -> None:
        with suppress(OSError):  # a read-only cache only costs the fallback
            self._pointer(revision).parent.mkdir(exist_ok=True)
            self._pointer(revision).write_text(commit)

    def _pointer(self, revision: str | None) -> Path:
        return self._cache / "refs" / f"aotpress-{digest(revision or self._revision)[:12]}"

    @property
    def _cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE, f"{self._kind}s--{self._repo.replace('/', '--')}")

    def _url(self, commit: str) -> str:
        return f"{self.url}/commit/{commit}"

    def _has_token(self) -> bool:
        return bool(self._token or get_token())

    def _call(self, action: str, request: Callable[[], T]) -> T:
        return requests.call(f"{action} the {self._kind} repo {self._repo}", request)


def _destination(path: Path, built: Manifest) -> str:
    return "/".join(path.parts[1:] if path.parts[0] == manifest.STOCK else (built.folder, *path.parts))


def _is_stock_block(path: str, stock_variant: str) -> bool:
    """Like `Block.VARIANT/package.pt2`."""
    return path.partition(".")[2] == f"{stock_variant}/package.pt2"


def _holds(listing: Listing, built: Manifest) -> bool:
    try:
        theirs = listing.complete_manifest(built.name, built.environment.variant)
    except DamagedError:
        return False
    return theirs is not None and theirs.model_dump_json() == built.model_dump_json()


def _visibility(info: Any) -> Visibility:
    return "private" if info.private is not False else "gated" if info.gated else "public"


def _files(info: Any) -> _Files:
    return {file.rfilename: file for file in info.siblings or ()}
