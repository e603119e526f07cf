"""The labels that Jobs are submitted with, and finding Jobs again by them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import partial

from huggingface_hub import HfApi, JobInfo

from ..errors import StoreError, UnreachableError
from ..format.manifest import digest
from ..hub import requests
from ..store import Store

PACKAGE = "AOTPRESS_PACKAGE"
"""A variable of each Job. A label's value cannot hold the `.` and the `/` of a package's folder."""
ACTIVE = ("SCHEDULING", "RUNNING")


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


def listed(namespace: str | None, wanted: Mapping[str, str], only_active: bool) -> list[JobInfo]:
    api, stages = HfApi(library_name="aotpress"), list(ACTIVE) if only_active else None
    ask = partial(api.list_jobs, status=stages, labels=dict(wanted), namespace=namespace)
    with requests.on_rate_limit(None):
        return requests.call("read the list of Jobs", lambda: list(ask()))


def active(store: Store, namespaces: Iterable[str | None], package: str | None = None) -> list[JobInfo]:
    """Also in the token's own namespace and that of the store's owner, where the token may look there."""
    found: dict[str, JobInfo] = {}
    for namespace in dict.fromkeys([*namespaces, None, str(store).removeprefix("models/").partition("/")[0]]):
        try:
            found |= {each.id: each for each in listed(namespace, labels(store, package), only_active=True)}
        except UnreachableError:
            raise
        except StoreError:  # the token cannot have started a Job there either
            continue
    return list(found.values())
