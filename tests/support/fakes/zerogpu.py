"""ZeroGPU's scheduler, for the real `spaces` worker to talk to. It says no as ZeroGPU does."""

import base64
import json
import time
import uuid
from dataclasses import dataclass

from fakes.loopback import Reply, Server, route

# `spaces` reads the model of the GPU from the driver, and multiplies each duration by that model's factor.
# On a machine without a GPU, the worker has no device to start and nothing to move to it.
PREAMBLE = """
import os, spaces
spaces.zero.config._read_gpu_information = lambda: "Model: NVIDIA RTX PRO 6000 Blackwell Server Edition"
spaces.zero.config.get_config.cache_clear()
if not os.path.exists("/dev/nvidiactl"):
    spaces.zero.torch.init = spaces.zero.torch.move = lambda *args, **kwargs: None
"""

TOKEN_SECONDS = 180
DAILY_SECONDS = {None: 120, "regular": 300, "pro": 2400}
SECONDS_AT_ONCE = {None: 120, "regular": 240, "pro": 2400}
"""By the level that the header X-Authenticated gives. A free account's 270 s are often refused."""


@dataclass
class Account:
    level: str | None
    used: float = 0


@dataclass
class Call:
    user: str | None
    token: str | None
    seconds: int
    """Of quota."""
    answer: str
    granted_at: float = 0
    held: float | None = None


class FakeScheduler(Server):
    def __init__(self):
        super().__init__()
        self.accounts = {None: Account(None), "free": Account("regular"), "pro": Account("pro")}
        self.calls = []
        self._tokens = {}
        self._has_started = False

    @property
    def variables(self):
        return {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": self.url}

    def asked(self, path):
        return [request for request in self.requests if request.path == path]

    def token(self, user):
        """What the Hub puts into the header X-IP-Token."""
        expires = time.time() + TOKEN_SECONDS
        parts = ({"alg": "HS256"}, {"user": user, "exp": expires}, uuid.uuid4().hex)
        token = ".".join(
            base64.urlsafe_b64encode(json.dumps(each).encode()).decode().strip("=") for each in parts
        )
        self._tokens[token] = (user, expires)
        return token

    def has_expired(self, token):
        return self._tokens.get(token, (None, 0))[1] < time.time()

    def expire_tokens(self):
        self._tokens = {token: (user, 0) for token, (user, _) in self._tokens.items()}

    @route("POST", "/schedule")
    def schedule(self, request):
        asked = {key: value for key, (value,) in request.query.items()}
        token, factor = asked.get("token"), 2 if asked.get("gpuSize") == "xlarge" else 1
        user = self._tokens.get(token, [None])[0]
        self.calls.append(call := Call(user, token, factor * int(asked["durationSeconds"]), "expired"))
        if token and self.has_expired(token):
            return Reply(401)
        # A Space may compile for 1,500 s while it starts, when there is no visitor to charge.
        account = self.accounts[user] if token or self._has_started else Account("pro")
        left = DAILY_SECONDS[account.level] - account.used
        if call.seconds > SECONDS_AT_ONCE[account.level]:
            call.answer, reply = "illegal-duration", Reply(429, {"left": int(left), "wait": -1})
        elif call.seconds > left:
            call.answer, reply = "quota-exceeded", Reply(429, {"left": int(left), "wait": 3600})
        else:
            grant = {
                "idle": True,
                "nvidiaIndex": 0,
                "nvidiaUUID": "0",
                "allowToken": str(len(self.calls) - 1),
            }
            call.answer, call.granted_at, reply = "approved", time.monotonic(), Reply(body=grant)
        reply.headers = {"X-Approve-Result": call.answer} | (
            {"X-Authenticated": account.level} if token else {}
        )
        return reply

    @route("POST", "/release")
    def release(self, request):
        call = self.calls[int(request.query["allowToken"][0])]
        call.held = time.monotonic() - call.granted_at
        self.accounts[call.user].used += call.held
        return Reply()

    @route("POST", "/allow")
    def allow(self, request):
        return Reply()

    @route("POST", "/startup-report")
    def report_startup(self, request):
        self._has_started = True
        return Reply()
