"""The GPU time and memory of whole builds, each within the memory of the ZeroGPU that its config names.

    python benchmarks/builds.py FOLDER CONFIG...

It runs `aotpress build` on random weights, with text encoders of their real size. The caches are in FOLDER,
so a new one gives a cold build, and a later config reuses the graphs of an earlier one.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import tomli_w
import torch

from aotpress.building.checks.preflight import ZEROGPU_GIB
from aotpress.config import read_config
from aotpress.config.schema import Config

CACHES = ("AOTPRESS_CACHE", "TORCHINDUCTOR_CACHE_DIR")
"""Triton's is inside Inductor's."""


def build(config: Config, folder: Path) -> dict[str, object]:
    file, store = folder / f"{config.name}.toml", folder / "store"
    file.write_text(tomli_w.dumps({"extends": config.name, "random": config.at_full_size().random}))
    torch.cuda.empty_cache()
    excess = max(torch.cuda.mem_get_info()[0] - ZEROGPU_GIB[config.gpu.size] * 2**30, 0)
    taken = torch.empty(excess, dtype=torch.uint8, device="cuda")
    least = offered = torch.cuda.mem_get_info()[0]

    command = [sys.executable, "-m", "aotpress", "build", file, "--random-weights", "--to", store]
    variables = os.environ | {name: str(folder / name) for name in CACHES}
    with subprocess.Popen(command, env=variables, stdout=sys.stderr) as process:
        while process.poll() is None:
            least = min(least, torch.cuda.mem_get_info()[0])
            time.sleep(0.05)
    del taken

    found = {"config": config.name, "status": process.returncode, "offered_gib": round(offered / 2**30, 1)}
    found["most_reserved_gib"] = round((offered - least) / 2**30, 1)
    for each in store.glob(f"{config.name}/*/manifest.json"):
        manifest = json.loads(each.read_text())
        found |= {key: manifest[key] for key in ("gpu_seconds", "peak_gb", "reused_graphs")}
        found["graph_ms"] = {graph["name"]: round(graph["compiled_ms"], 2) for graph in manifest["graphs"]}
    return found


if __name__ == "__main__":
    (root := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:]:
        print(json.dumps(build(read_config(name), root)), flush=True)
