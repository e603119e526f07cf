"""The seconds of each command in a fresh process, and how well `estimate` does on requests drawn at random.

    python benchmarks/interfaces.py FOLDER

It builds benchmarks/flux-narrow.toml and ddpm-cifar10 into FOLDER, unless that has them. The commands' Hub is
the tests' loopback one.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import aotpress
from aotpress.config import read_config
from aotpress.core.timing import timed
from aotpress.format.manifest import Manifest
from aotpress.store import card
from fakes import real_models
from fakes.hub import WRITER, FakeHub

CONFIG = Path(__file__).with_name("flux-narrow.toml").resolve()
STORES = 30


def commands(store: Path, hub: FakeHub) -> dict[str, float]:
    built = Manifest.read(manifest := next(store.glob(f"{CONFIG.stem}/*/manifest.json"))).model_copy(
        update={"model": "a/b"}
    )
    files = {f"{built.folder}/{each.name}": each.read_bytes() for each in manifest.parent.glob("*.pt2")}
    files[f"{built.folder}/manifest.json"] = built.model_dump_json().encode()
    for index in range(STORES):
        hub.commit(repo := f"me/store-{index}", files | {card.FILE: card.updated(None, built, repo)})
    real_models.put_on(hub, flux := read_config("flux-dev"))
    variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITER, "HF_HUB_CACHE": str(store.parent / "hub")}

    def seconds(*arguments: object) -> float:
        start = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(command, env=os.environ | variables, cwd=store.parent, check=True, capture_output=True)
        return round(time.perf_counter() - start, 2)

    return {
        "import aotpress": seconds("-c", "import aotpress"),
        "list": seconds("-m", "aotpress", "list", "--to", store),
        "skipped build": seconds("-m", "aotpress", "build", CONFIG, "--to", store),
        f"find, {STORES} stores": seconds("-m", "aotpress", "find", "a/b"),
        "init": seconds("-m", "aotpress", "init", flux.model, "--force"),
    }


def flux_request(draw: random.Random) -> dict[str, object]:
    return {
        "prompt": "A boat",
        "num_inference_steps": draw.randint(2, 28),
        "height": 16 * draw.randint(1, 6),
        "width": 16 * draw.randint(1, 6),
        "max_sequence_length": draw.choice((16, 77, 256)),
        "num_images_per_prompt": draw.choice((1, 1, 2, 5)),
    }


def ddpm_request(draw: random.Random) -> dict[str, object]:
    return {"num_inference_steps": draw.randint(2, 20), "batch_size": draw.choice((1, 2, 3, 4, 6, 9, 16, 20))}


REQUESTS = {CONFIG: flux_request, "ddpm-cifar10": ddpm_request}


def estimates(config: Path | str, store: Path) -> dict[str, object]:
    """Five requests are measured, and then twenty others are estimated.

    One short request runs after each, to show how far the host's own speed changes meanwhile.
    """
    pipe, draw = aotpress.from_config(config), random.Random(31)
    report, load = timed(lambda: aotpress.load(pipe, store))
    unmeasured, rows, host = type(pipe).__call__, [], []
    fixed = partial(unmeasured, pipe, **REQUESTS[config](random.Random(0)) | {"num_inference_steps": 3})
    for index in range(25):
        call = REQUESTS[config](draw)
        (found, asking), before = timed(lambda call=call: aotpress.estimate(pipe, **call)), report.eager_calls
        run = type(pipe).__call__ if index < 5 else unmeasured
        _, seconds = timed(lambda run=run, call=call: run(pipe, **call))
        is_right = found.compiled == (report.eager_calls == before)
        rows.append((is_right, asking, abs(found.seconds / seconds - 1)))
        host.append(min(timed(fixed)[1] for _ in range(2)))
    right, asked, errors = zip(*rows[5:], strict=True)
    return {
        "load": round(load, 2),
        "estimate, median and longest": (round(statistics.median(asked), 3), round(max(asked), 3)),
        "right about compiled": sum(right),
        "within 25% of the seconds": sum(each <= 0.25 for each in errors),
        "error, median and largest": (round(statistics.median(errors), 2), round(max(errors), 2)),
        "the short request, longest over shortest": round(max(host) / min(host), 2),
    }


if __name__ == "__main__":
    (packages := Path(sys.argv[1]).resolve() / "store").parent.mkdir(parents=True, exist_ok=True)
    build = [sys.executable, "-m", "aotpress", "build", *REQUESTS, "--to", packages]
    subprocess.run(build, check=True, stdout=sys.stderr)
    found = {Path(each).stem: estimates(each, packages) for each in REQUESTS}
    with FakeHub() as loopback:
        print(json.dumps(commands(packages, loopback) | found, indent=2))
