"""An OpenID provider that signs in whoever `account` is, for Gradio's real sign-in routes."""

import time
from urllib.parse import urlencode

from joserfc import jwt
from joserfc.jwk import RSAKey

from loopback import Reply, Server, route


class FakeSignIn(Server):
    account = None

    def __init__(self):
        super().__init__()
        self._key = RSAKey.generate_key(2048, {"kid": "only"})

    @property
    def variables(self):
        client = {"OAUTH_CLIENT_ID": "app", "OAUTH_CLIENT_SECRET": "secret", "OAUTH_SCOPES": "openid profile"}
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
        self._nonce = asked["nonce"]
        answer = urlencode({"code": "granted", "state": asked["state"]})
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
        profile = {"name": "", "profile": "", "picture": "", **self.account}
        identity = jwt.encode({"alg": "RS256", "kid": "only"}, claims | profile, self._key)
        grant = {"access_token": "granted", "token_type": "bearer", "scope": "openid", "expires_in": 600}
        return Reply(body={**grant, "id_token": identity})
