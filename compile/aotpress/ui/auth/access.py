"""Who may change things. On a Space that is its maintainers. Elsewhere it is whoever reaches loopback."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import gradio as gr
from huggingface_hub import HfApi
from starlette.requests import Request

from ...building.checks.estimate import Account
from ...environment import split_list
from ...errors import RefusedError, StoreError
from ...hub import requests

SIGN_IN_PROBLEM = "sign_in_problem"
"""In the session: why the latest attempt left the visitor signed out."""
SIGN_IN_ID = "id"
"""In the session's grant."""

_TRUST_SECONDS = 300
"""For this long the Hub's answer about a token stands. It limits these questions severely."""


class SignIns:
    """A cookie is signed, and cannot be taken back. So it counts only while this server knows its id."""

    def __init__(self) -> None:
        self._ends: dict[str, float] = {}

    def open(self, until: float) -> str:
        self._ends = {key: end for key, end in self._ends.items() if end > time.time()}
        self._ends[key := secrets.token_urlsafe(16)] = until
        return key

    def close(self, key: str | None) -> None:
        self._ends.pop(key or "", None)

    def is_open(self, key: str | None) -> bool:
        return self._ends.get(key or "", 0) > time.time()


sign_ins = SignIns()


@dataclass(frozen=True)
class Caller:
    name: str | None
    is_maintainer: bool
    has_paid_plan: bool = True
    """Also where that is not known."""
    sign_in_problem: str | None = None
    is_api_client: bool = False
    request: Request | None = field(default=None, compare=False, repr=False)

    @property
    def account(self) -> Account:
        """As ZeroGPU sees this request. From a browser, only a queued one has the visitor's token."""
        if not (self.request and self.request.headers.get("x-ip-token")):
            return "anonymous"
        return "pro" if self.has_paid_plan else "free"

    def require_maintainer(self) -> None:
        if self.is_maintainer:
            return
        if self.name:
            raise RefusedError(
                f"{self.name} is not a maintainer here. The owner can add you to AOTPRESS_MAINTAINERS."
            )
        how = "Pass `oauth_token`" if self.is_api_client else "Sign in at the top of the page"
        raise RefusedError(
            ". ".join(filter(None, ("Only maintainers may do this", self.sign_in_problem, f"{how}.")))
        )


def space() -> str | None:
    return os.environ.get("SPACE_ID")


def can_sign_in() -> bool:
    return bool(space() and os.environ.get("OAUTH_CLIENT_ID") and os.environ.get("SYSTEM") == "spaces")


def owner() -> str:
    return str(space()).partition("/")[0].lower()


def identify(request: Request | gr.Request | None, token: str | None = None) -> Caller:
    """By the session that signing in left, else by an API client's token."""
    http = request.request if isinstance(request, gr.Request) else request
    session = http.scope.get("session", {}) if http else {}
    if not space():
        caller = Caller(None, is_maintainer=True)
    elif sign_ins.is_open((grant := session.get("oauth_info", {})).get(SIGN_IN_ID)):
        caller = _judged(grant["userinfo"], "preferred_username")
    elif token:
        caller = _bearer(token, int(time.time() / _TRUST_SECONDS))
    else:
        problem = "Your sign-in has expired" if grant else session.get(SIGN_IN_PROBLEM)
        caller = Caller(None, is_maintainer=False, sign_in_problem=problem)
    return replace(caller, request=http)


def has_paid_plan(account: Mapping[str, Any]) -> bool:
    """An organisation's plan gives its members the quota of a PRO account."""
    plans = (each.get("isEnterprise") or each.get("plan") for each in account.get("orgs") or ())
    return bool(account.get("isPro", True) or any(plans))


@lru_cache(maxsize=256)
def _bearer(token: str, _period: int) -> Caller:
    try:
        with requests.on_rate_limit(None):
            account = requests.call("check the token", lambda: HfApi().whoami(token))
    except StoreError:
        raise RefusedError("The Hub did not confirm this token. Check it, and try again.") from None
    # A read token is handed around freely, and any app that a maintainer signs in to gets an OAuth token.
    if account.get("auth", {}).get("accessToken", {}).get("role") not in ("write", "fineGrained"):
        raise RefusedError("This token may only read. Pass a write token or a fine-grained one.")
    return _judged(account, "name")


def _judged(account: Mapping[str, Any], key: str) -> Caller:
    listed = [name.lstrip("@").lower() for name in split_list(os.environ.get("AOTPRESS_MAINTAINERS"))]
    roles = {str(each.get(key)).lower(): each.get("roleInOrg") for each in account.get("orgs") or ()}
    is_maintainer = account[key].lower() in (owner(), *listed) or roles.get(owner()) in ("admin", "write")
    return Caller(account[key], is_maintainer, has_paid_plan(account))
