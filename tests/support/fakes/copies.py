"""One real package under other names, for tests of what happens around a build and not in it."""

import os
import shutil
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from aotpress.config import parse_config, read_config
from aotpress.environment import Environment
from aotpress.format.manifest import FILE, Manifest
from fakes.jobs import container


def copy(store, folder, **changes):
    """Of the one package in `store`. The manifest is not written."""
    (original,) = Path(store).glob(f"*/*/{FILE}")
    shutil.copytree(original.parent, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(FILE))
    return Manifest.read(original).model_copy(update={"created": datetime.now(UTC)} | changes)


def executor(request, log):
    """It writes each name to the file BUILT, and takes as long as there is a file BUILT.hold."""
    built = Path(os.environ["BUILT"])
    log.info("a line before the compile")
    with log.stage("compile"):
        while built.with_suffix(".hold").exists():
            log.progress()
            time.sleep(0.05)
    with built.open("a") as file:
        print(request.build_key.name, file=file)
    return copy(os.environ["ORIGINAL"], request.folder, **dict(request.build_key), gpu_seconds=42)


def publish(hub, repo, store, build_key, **changes):
    with tempfile.TemporaryDirectory() as top:
        package = copy(store, folder := Path(top), **dict(build_key), **changes)
        package.write(folder)
        paths = filter(Path.is_file, folder.rglob("*"))
        files = {f"{package.folder}/{path.relative_to(top)}": path.read_bytes() for path in paths}
    with hub._lock:
        hub.commit(repo, (hub.files(repo) if repo in hub.repos else {}) | files)


def publish_for(job, hub, repo, store):
    """What a Job of a shipped config would, or of an added one."""
    added = hub.files(repo).get(f"_added/{(name := job.package.partition('/')[0])}.toml")
    config = parse_config(added.decode(), name) if added else read_config(name)
    build_key = config.build_key("--max-autotune" in job.spec["command"])
    publish(hub, repo, store, build_key, environment=Environment(**container(job.spec)))
    return "COMPLETED", "done"
