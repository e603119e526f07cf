"""The labels that Jobs are submitted with, and finding Jobs again by them."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from huggingface_hub import HfApi, JobInfo, constants, get_token

from ..errors import StoreError
from ..format.manifest import digest
from ..hub import requests
from ..store import Store

PACKAGE = "AOTPRESS_PACKAGE"
"""A variable of each Job. A label's value cannot hold the `.` and the `/` of a package's folder."""
ACTIVE = ("SCHEDULING", "RUNNING")
_ACCOUNT_SECONDS = 300


class ForeignNamespaceError(StoreError):
    """The Hub has confirmed that this token has no part in the Jobs of a namespace."""


def labels(store: Store, package: str | None = None, run: str | None = None) -> dict[str, str]:
    found = {"aotpress-store": digest(str(store).lower())[:32], "aotpress-run": run}
    found["aotpress-package"] = package and digest(package)[:32]
    return {key: value for key, value in found.items() if value}


def job_name(package: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", f"aotpress-{package}")[:100]


def package_of(job: JobInfo) -> str:
    return str((job.environment or {}).get(PACKAGE) or job.id)


def is_active(job: JobInfo) -> bool:
    return job.status.stage in ACTIVE


def by_submission(job: JobInfo) -> tuple[float, str]:
    """Every process puts two Jobs in the same order."""
    return job.created_at.timestamp() if job.created_at else math.inf, job.id


def listed(namespace: str | None, wanted: Mapping[str, str], only_active: bool) -> list[JobInfo]:
    """A refusal says nothing about which Jobs run, so it raises StoreError."""
    api, stages = HfApi(library_name="aotpress"), list(ACTIVE) if only_active else None
    ask = partial(api.list_jobs, status=stages, labels=dict(wanted), namespace=namespace)
    try:
        with requests.on_rate_limit(None):
            return requests.call(f"read the list of {namespace or 'your'} Jobs", lambda: list(ask()))
    except StoreError as error:
        if requests.status(error.__cause__) in (403, 404) and _has_no_rights(namespace):
            raise ForeignNamespaceError(str(error)) from error
        raise


def active(store: Store, namespace: str | None, package: str | None = None) -> list[JobInfo]:
    """Those that a Job in `namespace` would repeat. The earliest comes first."""
    own = listed(namespace, labels(store, package), only_active=True)
    others = _active_in([each for each in _usual_namespaces(store) if each != namespace], store, package)
    return sorted({each.id: each for each in (*own, *others)}.values(), key=by_submission)


def visible(store: Store, namespaces: Iterable[str | None]) -> list[JobInfo]:
    """The active ones in these namespaces and in the usual ones, as far as the token has a part in them."""
    found = _active_in(dict.fromkeys([*namespaces, *_usual_namespaces(store)]), store, None)
    return list({each.id: each for each in found}.values())


def _usual_namespaces(store: Store) -> list[str | None]:
    """The token's own, and that of the store's owner."""
    return [None, str(store).removeprefix("models/").partition("/")[0]]


def _active_in(namespaces: Iterable[str | None], store: Store, package: str | None) -> Iterator[JobInfo]:
    for namespace in namespaces:
        with suppress(ForeignNamespaceError):
            yield from listed(namespace, labels(store, package), only_active=True)


def _account() -> dict[str, Any]:
    return _whoami(constants.ENDPOINT, get_token(), time.time() // _ACCOUNT_SECONDS)


@lru_cache(maxsize=1)
def _whoami(*_: object) -> dict[str, Any]:
    """The Hub limits this question severely, so its answer is kept by the arguments."""
    with requests.on_rate_limit(None):
        return requests.call("check the token", HfApi(library_name="aotpress").whoami)


def token_owner() -> str | None:
    """Who pays for Jobs that name no namespace. None if the Hub does not say."""
    with suppress(StoreError):
        return str(_account()["name"])
    return None


def _has_no_rights(namespace: str | None) -> bool:
    """Whether the Hub's description of the token explains a refusal. Otherwise that may be a fault."""
    account = _account()
    name = (namespace or account["name"]).lower()
    roles = {each["name"].lower(): each.get("roleInOrg") for each in account.get("orgs") or ()}
    if name != account["name"].lower() and roles.get(name, "read") in ("read", "contributor"):
        return True
    if (scopes := account.get("auth", {}).get("accessToken", {}).get("fineGrained")) is None:
        return False
    ours = (each for each in scopes.get("scoped", ()) if each["entity"].get("name", "").lower() == name)
    return not any(right.startswith("job.") for each in ours for right in each["permissions"])
