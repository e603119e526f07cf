"""Creates or updates the Space from a checkout."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from ..environment import split_list
from ..errors import ConfigError
from ..events import Log, redact
from ..hub import requests
from ..hub.links import parse_repo, requirement_for
from ..store import Store
from ..store.folder import FolderStore

_MAINTAINERS = "AOTPRESS_MAINTAINERS"
_FILES = (
    *("app.py", "requirements.txt", "README.md", "CHANGELOG.md", "LICENSE", "pyproject.toml"),
    *(
        "assets/*",
        "docs/**/*.md",
        "compile/**/*.toml",
        "models/**/*",
        "compile/**/*.py",
        "compile/**/*.html",
        "compile/**/*.css",
    ),
    *("compile/**/*.js", "compile/aotpress/py.typed"),
)


def deploy(
    checkout: Path, space: str, store: Store, hardware: str, variables: Mapping[str, str], log: Log
) -> str:
    """Returns the Space's address. The token that deploys is the one that the Space publishes with."""
    if (repo := parse_repo(space)) is None or repo.kind not in (None, "space"):
        raise ConfigError(f"{redact(space)!r} is not a Space. Write it as owner/name.")
    if not all((checkout / name).exists() for name in ("app.py", "requirements.txt", "compile/aotpress")):
        raise ConfigError(f"{checkout} is not a checkout of aotpress. Run this command in one.")
    if isinstance(store, FolderStore):
        raise ConfigError(f"A restart of the Space would erase the folder {store}. Pass --to owner/name.")
    store.check_writable()  # which also refuses to go on without a token
    store.create()

    api = HfApi(library_name="aotpress")
    call = partial(requests.call, f"set up the Space {repo.id}")
    wanted: Any = hardware
    with log.stage(f"set up {repo.id} on {hardware}"):
        call(
            partial(
                api.create_repo,
                repo.id,
                repo_type="space",
                space_sdk="gradio",
                space_hardware=wanted,
                exist_ok=True,
            )
        )
        call(partial(api.request_space_hardware, repo.id, wanted))
        call(partial(api.add_space_secret, repo.id, "HF_TOKEN", str(get_token())))
        maintainers = call(partial(_maintainers, api, repo.id, variables.get(_MAINTAINERS)))
        for name, value in {"AOTI_DATASET_REPO": str(store), **variables, _MAINTAINERS: maintainers}.items():
            call(partial(api.add_space_variable, repo.id, name, value))
    with log.stage("upload the app"):
        call(partial(_upload, api, repo.id, checkout))
    log.info(f"a Space that loads its packages needs this in requirements.txt: {requirement_for(repo.id)}")
    return f"{api.endpoint}/spaces/{repo.id}"


def _maintainers(api: HfApi, space: str, given: str | None) -> str:
    """With the deployer, whose role in an organisation the Space may never get to see."""
    if given is None and (before := api.get_space_variables(space).get(_MAINTAINERS)):
        given = before.value
    return ",".join(split_list(f"{given or ''} {api.whoami(cache=True)['name']}"))


def _upload(api: HfApi, space: str, checkout: Path) -> None:
    """In one commit. Source that the checkout no longer has goes, and configs added on the Hub stay."""
    paths = (path for pattern in _FILES for path in checkout.glob(pattern) if path.is_file())
    files = {path.relative_to(checkout).as_posix(): path for path in paths if not path.name.startswith(".")}
    present = (each.rfilename for each in api.space_info(space).siblings or ())
    changes = [
        *(CommitOperationAdd(name, path) for name, path in sorted(files.items())),
        *(
            CommitOperationDelete(name)
            for name in present
            if name.startswith("compile/") and name not in files
        ),
    ]
    api.create_commit(space, changes, commit_message="Deploy aotpress", repo_type="space")  # type: ignore[arg-type]
