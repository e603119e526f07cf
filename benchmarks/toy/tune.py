"""Tunes the trained toy at several bounds, and holds each package against eager on fresh seeds.

    python benchmarks/toy/tune.py FOLDER PSNR...

FOLDER is that of `train.py`, and gets the packages.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from statistics import mean, median

import tomli_w
from model import WEIGHTS

import aotpress
from aotpress import sources
from aotpress.building import workflow
from aotpress.config import read_config
from aotpress.core.timing import timed
from aotpress.environment import detect
from aotpress.events import Log
from aotpress.store import open_store

SEEDS = range(1000, 1008)


def measure(folder: Path, psnr: float) -> dict[str, object]:
    table = {"extends": str(Path(__file__).with_name("toy-tuned.toml").resolve()), "gate": {"psnr": psnr}}
    (file := folder / f"toy-{psnr:g}db.toml").write_text(tomli_w.dumps(table))
    config, say = read_config(file), partial(print, file=sys.stderr)
    (result,) = workflow.run([config], open_store(folder / "packages"), say)
    if result.error:
        sys.exit(result.error)

    source = sources.prepare(config, Log(config.name, say))
    eager, tuned = (source.load(detect().device) for _ in range(2))
    report = aotpress.load(tuned.model, folder / "packages", name=config.name, strict=True)
    found, speedups = [], []
    for seed in SEEDS:
        prompt = config.tuning.prompts[seed % len(config.tuning.prompts)]
        (expected, before), (actual, after) = (
            timed(partial(each.sample, seed, prompt)) for each in (eager, tuned)
        )
        found.append(expected.psnr(actual))
        speedups.append(before / after)
    return {
        "bound": psnr,
        "plan": result.manifest.tuning.chosen.label,
        "mean_psnr": round(mean(found), 1),
        "worst_psnr": round(min(found), 1),
        "speedup": round(median(speedups), 2),
        "gpu_seconds": result.manifest.gpu_seconds,
        "reasons": report.reasons,
    }


if __name__ == "__main__":
    os.environ[WEIGHTS] = str(root := Path(sys.argv[1]).resolve())
    for each in sys.argv[2:]:
        print(json.dumps(measure(root, float(each))), flush=True)
