"""Keeps the cookie of Gradio's sign-in small, ends it at a sign-out, and says why a sign-in failed."""

from __future__ import annotations

from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import access

_SIGN_IN = "/login/huggingface"
_CALLBACK = "/login/callback"
_SIGN_OUT = "/logout"
_NO_COOKIES = (
    "Your browser blocks the cookie that signing in needs, because the Hub shows this Space in a frame. "
    "Allow third-party cookies on huggingface.co, and reload the page."
)


class SignInMiddleware:
    """It runs inside Gradio's session middleware, which writes the cookie as the response passes it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        earlier = scope.get("session", {}).get("oauth_info", {})
        if scope.get("path") == _SIGN_OUT:
            access.sign_ins.close(earlier.get(access.SIGN_IN_ID))
        if scope.get("path") not in (_SIGN_IN, _CALLBACK) or "session" not in scope:
            return await self._app(scope, receive, send)
        from authlib.integrations.base_client import OAuthError

        request, session = Request(scope), scope["session"]
        if "_nb_redirects" in request.query_params and not request.cookies:  # Gradio would try for ever
            return await PlainTextResponse(_NO_COOKIES, 400)(scope, receive, send)

        async def send_with_a_small_session(message: Message) -> None:
            if message["type"] == "http.response.start" and session.get("oauth_info", earlier) is not earlier:
                access.sign_ins.close(earlier.get(access.SIGN_IN_ID))
                session["oauth_info"] = _essentials(session["oauth_info"])
                session.pop(access.SIGN_IN_PROBLEM, None)
            await send(message)

        try:
            await self._app(scope, receive, send_with_a_small_session)
        except Exception as error:  # noqa: BLE001  A reply of the Hub's that is no grant fails in many ways.
            problem = (
                f"The Hub did not {'confirm' if isinstance(error, OAuthError) else 'answer'} your sign-in"
            )
            declined = request.query_params.get("error") == "access_denied"
            access.sign_ins.close(earlier.get(access.SIGN_IN_ID))
            session.clear()  # each attempt leaves its state there
            session[access.SIGN_IN_PROBLEM] = "You declined to sign in" if declined else problem
            await RedirectResponse("/")(scope, receive, send)


def _essentials(grant: dict[str, Any]) -> dict[str, Any]:
    """A browser drops a cookie over 4 KB, and a grant lists each organisation twice. No token is kept."""
    user = grant["userinfo"]
    ours = [each for each in user.get("orgs") or () if each["preferred_username"].lower() == access.owner()]
    profile = {
        "preferred_username": user["preferred_username"],
        "isPro": access.has_paid_plan(user),
        "orgs": [{key: each.get(key) for key in ("preferred_username", "roleInOrg")} for each in ours],
    }
    return {
        access.SIGN_IN_ID: access.sign_ins.open(until=grant["expires_at"]),
        "access_token": "",
        "scope": grant["scope"],
        "expires_at": grant["expires_at"],
        "userinfo": profile,
    }
