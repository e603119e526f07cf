"""The Hub's OpenID provider, for Gradio's real sign-in routes. It signs in whoever `account` is."""

import time
from urllib.parse import urlencode

from huggingface_hub import SpaceCard
from joserfc import jwt
from joserfc.jwk import RSAKey

from fakes.loopback import Reply, Server, route
from processes import TESTS


class FakeSignIn(Server):
    account = None
    consents = True

    def __init__(self):
        super().__init__()
        self._front_matter = SpaceCard.load(TESTS.parent / "README.md").data.to_dict()
        self._key = RSAKey.generate_key(2048, {"kid": "only"})

    @property
    def variables(self):
        scopes = " ".join(["openid", "profile", *self._front_matter.get("hf_oauth_scopes", ())])
        client = {"OAUTH_CLIENT_ID": "app", "OAUTH_CLIENT_SECRET": "secret", "OAUTH_SCOPES": scopes}
        return {"SYSTEM": "spaces", "OPENID_PROVIDER_URL": self.url, **client}

    @route("GET", "/.well-known/openid-configuration")
    def describe(self, request):
        paths = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
        return Reply(body={"issuer": self.url, **{key: f"{self.url}/{path}" for key, path in paths.items()}})

    @route("GET", "/keys")
    def keys(self, request):
        return Reply(body={"keys": [self._key.as_dict(private=False)]})

    @route("GET", "/authorize")
    def authorize(self, request):
        asked = {key: value for key, (value,) in request.query.items()}
        self._nonce, self._scope = asked["nonce"], asked["scope"]
        verdict = {"code": "granted"} if self.consents else {"error": "access_denied"}
        answer = urlencode({**verdict, "state": asked["state"]})
        return Reply(302, headers={"Location": f"{asked['redirect_uri']}&{answer}"})

    @route("POST", "/token")
    def token(self, request):
        now = int(time.time())
        claims = {
            "iss": self.url,
            "aud": "app",
            "sub": "1",
            "iat": now,
            "exp": now + 600,
            "nonce": self._nonce,
        }
        identity = jwt.encode({"alg": "RS256", "kid": "only"}, claims | self._profile(), self._key)
        grant = {"token_type": "bearer", "scope": self._scope, "expires_in": 600, "id_token": identity}
        return Reply(body={**grant, "access_token": f"hf_oauth_{'a' * 420}", "refresh_token": "r" * 60})

    def _profile(self):
        def described(name):
            picture = f"https://cdn-avatars.huggingface.co/v1/production/uploads/{'0' * 24}/{'p' * 21}.png"
            return {"sub": "0" * 24, "name": name, "preferred_username": name, "picture": picture}

        hidden = () if "read-memberships" in self._scope.split() else ("roleInOrg",)
        organisations = [
            described(each["name"]) | {key: value for key, value in each.items() if key not in hidden}
            for each in self.account["orgs"]
        ]
        own = {"profile": "", "isPro": self.account["isPro"], "orgs": organisations}
        return described(self.account["name"]) | own | {"sub": "1"}
