"""As much of the Hugging Face Hub as publishing and downloading use."""

import base64
import functools
import hashlib
import json
import math
import time

from huggingface_hub import RepoCard

from fakes.jobs import FakeJobs
from fakes.loopback import Reply, route

WRITER = "hf_" + "w" * 34
READER = "hf_" + "r" * 34

_ID = r"(?P<repo>[^/]+/[^/]+)"
_API = rf"/api/(?:datasets|models|spaces)/{_ID}"


def account(name, role=None, organisations=("team",), token="write", is_pro=True):
    """As `whoami` describes it."""
    memberships = [{"name": each, "roleInOrg": role, "isEnterprise": False} for each in organisations]
    auth = {"accessToken": {"role": token}} if token else {}
    return {"name": name, "isPro": is_pro, "orgs": memberships, "auth": auth}


def _is_lfs(path):
    return path.endswith((".pt2", ".png", ".mp4", ".safetensors", ".bin", ".pt"))


def _refusal(status, code):
    return Reply(status, {"error": code}, {"X-Error-Code": code})


def _token(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _needs(access):
    """Answers as the Hub does for a missing repo or a token that falls short."""

    def decorate(handler):
        @functools.wraps(handler)
        def checked(self, request, repo, **parts):
            token, is_public = _token(request), repo in self.repos and repo not in self.private
            if token not in (WRITER, READER) and (token or access == "write" or not is_public):
                return _refusal(401, "RepoNotFound")
            if repo not in self.repos:
                return _refusal(404, "RepoNotFound")
            if access == "write" and token != WRITER:
                return _refusal(403, "Forbidden")
            return handler(self, request, repo, **parts)

        return checked

    return decorate


class FakeHub(FakeJobs):
    def __init__(self):
        super().__init__()
        self.repos = {}
        """By id: each commit's files, oldest first."""
        self.private = set()
        self.models = set()
        """The repos that were created as model repos."""
        self.settings = {}
        """Of Spaces."""
        self.accounts = {WRITER: account("me"), READER: account("me", token="read")}
        """By token: what `whoami` answers."""
        self.sizes = {}
        """By repo and path: a size that listings give in place of the content's."""
        self._limit = None
        self._blobs = {}

    def head(self, repo):
        return next(reversed(self.repos[repo]))

    def files(self, repo):
        return self.repos[repo][self.head(repo)]

    def commit(self, repo, files):
        history = self.repos.setdefault(repo, {})
        sha = hashlib.sha1(f"{self.url} {repo} {len(history)}".encode()).hexdigest()
        history[sha] = files
        return sha

    def upload_folder(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commit(repo, {path.relative_to(folder).as_posix(): path.read_bytes() for path in files})

    def limit_rate(self, requests, seconds):
        """From now on, each window of this length admits so many requests."""
        self._limit, self._window_ends = (requests, seconds), 0

    def answer(self, request):
        if self._limit is None:
            return super().answer(request)
        (requests, seconds), now = self._limit, time.monotonic()
        with self._lock:
            if now >= self._window_ends:
                self._left, self._window_ends = requests, now + seconds
            self._left = left = self._left - 1
        reply = super().answer(request) if left >= 0 else Reply(429, {"error": "We had to rate limit you."})
        reply.headers |= {
            "RateLimit": f'"api";r={max(left, 0)};t={math.floor(self._window_ends - now)}',
            "RateLimit-Policy": f'"fixed window";"api";q={requests};w={seconds}',
        }
        return reply

    def _resolve(self, repo, revision):
        return self.head(repo) if revision in (None, "main") else revision

    @route("POST", "/api/repos/create")
    def create(self, request):
        asked = request.json()
        repo = f"{asked['organization']}/{asked['name']}"
        if _token(request) != WRITER:
            return _refusal(403, "Forbidden")
        reply = Reply(409 if repo in self.repos else 200, {"url": f"{self.url}/datasets/{repo}"})
        if repo not in self.repos:
            self.commit(repo, {".gitattributes": b""})
            self.models |= {repo} if asked.get("type", "model") == "model" else set()
            if asked.get("private") or asked.get("visibility") == "private":
                self.private.add(repo)
        return reply

    @route("POST", rf"/api/spaces/{_ID}/(?P<setting>hardware|secrets|variables)")
    @_needs("write")
    def set_up_space(self, request, repo, setting):
        asked = request.json()
        self.settings[repo, setting, asked.get("key")] = asked.get("value", asked.get("flavor"))
        return Reply(body={"stage": "BUILDING", "hardware": {}} if setting == "hardware" else {})

    @route("GET", rf"/api/spaces/{_ID}/variables")
    @_needs("write")
    def variables(self, request, repo):
        ours = (key for space, setting, key in self.settings if (space, setting) == (repo, "variables"))
        return Reply(body={key: {"key": key, "value": self.settings[repo, "variables", key]} for key in ours})

    @route("GET", "/api/whoami-v2")
    def whoami(self, request):
        found = self.accounts.get(_token(request))
        return Reply(body=found) if found else _refusal(401, "Unauthorized")

    @route("POST", "/api/validate-yaml")
    def validate(self, request):
        return Reply(body={"errors": [], "warnings": []})

    @route("GET", "/api/(?P<kind>datasets|models)")
    def search(self, request, kind):
        """By the tags in the cards' metadata. A token also sees the private repos."""
        found = []
        for repo in (each for each in self.repos if (each in self.models) == (kind == "models")):
            card = self.files(repo).get("README.md", b"").decode()
            tags = RepoCard(card).data.get("tags") or [] if card.startswith("---") else []
            is_visible = repo not in self.private or _token(request) in (WRITER, READER)
            if is_visible and set(request.query["filter"]) <= set(tags):
                found.append({"id": repo, "tags": tags, "private": repo in self.private})
        return Reply(body=found)

    @route("GET", rf"{_API}/auth-check/write")
    @_needs("write")
    def auth_check(self, request, repo):
        return Reply()

    @route("GET", rf"{_API}(?:/revision/(?P<revision>.+))?")
    @_needs("read")
    def info(self, request, repo, revision):
        sha = self._resolve(repo, revision)
        if sha not in self.repos[repo]:
            return _refusal(404, "RevisionNotFound")
        is_detailed = request.query.get("blobs", [""])[0].lower() == "true"
        siblings = [
            {"rfilename": path} | (self._details(repo, path, data) if is_detailed else {})
            for path, data in self.repos[repo][sha].items()
        ]
        return Reply(body={"id": repo, "sha": sha, "private": repo in self.private, "siblings": siblings})

    def _details(self, repo, path, data):
        """Git's hash of a large file is that of its pointer."""
        size, sha256 = self.sizes.get((repo, path), len(data)), hashlib.sha256(data).hexdigest()
        stored = f"oid sha256:{sha256}\nsize {size}\n".encode() if _is_lfs(path) else data
        lfs = {"lfs": {"size": size, "sha256": sha256, "pointerSize": len(stored)}} if _is_lfs(path) else {}
        return {
            "size": size,
            "blobId": hashlib.sha1(b"blob %d\0%b" % (len(stored), stored)).hexdigest(),
            **lfs,
        }

    @route("GET", rf"{_API}/tree/(?P<revision>[^/]+)")
    @_needs("read")
    def tree(self, request, repo, revision):
        files = self.repos[repo][self._resolve(repo, revision)].items()
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files
        ]
        return Reply(body=entries)

    @route("GET HEAD", rf"(?:/datasets)?/{_ID}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
    @_needs("read")
    def download(self, request, repo, revision, path):
        sha = self._resolve(repo, revision)
        if (data := self.repos[repo].get(sha, {}).get(path)) is None:
            return _refusal(404, "EntryNotFound")
        return Reply(body=data, headers={"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": sha})

    @route("POST", rf"{_API}/preupload/main")
    @_needs("write")
    def preupload(self, request, repo):
        paths = (file["path"] for file in request.json()["files"])
        modes = {path: "lfs" if _is_lfs(path) else "regular" for path in paths}
        files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
        return Reply(body={"files": files})

    @route("POST", rf"(?:/datasets|/spaces)?/{_ID}\.git/info/lfs/objects/batch")
    @_needs("write")
    def batch(self, request, repo):
        objects = [
            {**blob, "actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}
            for blob in request.json()["objects"]
        ]
        return Reply(body={"transfer": "basic", "objects": objects})

    @route("PUT", r"/blobs/(?P<oid>\w+)")
    def upload(self, request, oid):
        assert hashlib.sha256(request.body).hexdigest() == oid
        self._blobs[oid] = request.body
        return Reply()

    @route("POST", rf"{_API}/commit/main")
    @_needs("write")
    def create_commit(self, request, repo):
        files = dict(self.files(repo))
        for line in map(json.loads, request.body.splitlines()):
            value = line["value"]
            match line["key"]:
                case "header" if value.get("parentCommit", self.head(repo)) != self.head(repo):
                    return _refusal(412, "PreconditionFailed")
                case "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    files[value["path"]] = self._blobs[value["oid"]]
                case "deletedFile":
                    del files[value["path"]]
        sha = self.commit(repo, files)
        return Reply(body={"commitOid": sha, "commitUrl": f"{self.url}/datasets/{repo}/commit/{sha}"})
