"""Builds each contender, and then runs their Spaces one after the other."""

from __future__ import annotations

import gc
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from ... import sources
from ...building import workflow
from ...building.state import state_of
from ...building.workers import run_in_worker
from ...compiler.capture.targets import targets_of
from ...config import Config
from ...environment import detect
from ...errors import BuildError, ConfigError, needing_extra
from ...events import Log
from ...precision.presets import split_name
from ...sources.pipeline import PipelineSource
from ...store import Location, open_store
from ..contenders import config_for
from ..run import Benchmark
from .scheduler import scheduler
from .space import Space, SpaceResult

ON_ZEROGPU = ("eager", "spaces", "aotpress")
_LORAS = 4
_RANK = 32
_SCRIPT = f"import spaces, sys; from {Space.__module__} import main; main(sys.argv[1])"


def bench_on_zerogpu(
    config: Config,
    names: Sequence[str],
    source: Location | None,
    keep: Path | None,
    log: Log,
    rank: int | None,
    steps: int,
) -> list[SpaceResult]:
    """aotpress uses its package in `source`, if that has it. Builds are kept in `keep`, and used again."""
    for name in (name for name in names if split_name(name)[0] not in ON_ZEROGPU):
        raise ConfigError(f"`--zerogpu` does not time {name}", f"Choose among {', '.join(ON_ZEROGPU)}.")
    with needing_extra("app"):
        import gradio, spaces  # noqa: E401, F401, I001  The worker needs both.
    if not isinstance(prepared := sources.prepare(config.at_full_size(), log), PipelineSource):
        raise ConfigError(f"{config.name} is no diffusers pipeline, which `--zerogpu` needs.")
    results = []
    with tempfile.TemporaryDirectory() as temporary, scheduler() as address:
        scratch = Path(temporary)
        loras = _random_loras(prepared, rank or _RANK, scratch)
        variables = {
            **{"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": address},
            **{"ZEROGPU_OFFLOAD_DIR": str(scratch / "packed"), "AOTPRESS_CACHE": str(scratch / "cache")},
            "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": str(scratch / "nothing"),  # or it deletes the downloaded model
        }
        for name in dict.fromkeys(["eager", *names]):
            result = SpaceResult(config.name, name, detect().hardware)
            try:
                own = config_for(name, config)
                built = _built(name, own, prepared, source, keep or scratch, log)
                space = Space(result, own.at_full_size(), built, detect().device, steps)
                space.loras = [] if space.kind == "spaces" else loras  # its graphs would ignore them
                with log.stage(f"run the Space of {name}"), tempfile.TemporaryDirectory() as checkpoint:
                    space.checkpoint = Path(checkpoint) if space.kind == "aotpress" and own.quantize else None
                    space.result = result = _in_a_space(space.time_requests, variables, scratch)
                    if space.checkpoint and not result.error:
                        result = _in_a_space(space.time_the_checkpoint, variables, scratch)
            except Exception as error:  # noqa: BLE001  A peer that cannot do this model does not stop the rest.
                result.error = log.failure(error, name)
            results.append(result)
            figures = (f"{key} {each:.3f}" for key, each in vars(result).items() if isinstance(each, float))
            log.info(f"{name}: {', '.join(figures) or 'no figures'}")
    return _with_speedups(results)


def _built(
    name: str, config: Config, prepared: PipelineSource, source: Location | None, keep: Path, log: Log
) -> str:
    if name.startswith("spaces"):
        benchmark = Benchmark(prepared.load(detect().device), prepared.config, None, keep, log)
        error, folders = benchmark.add(name).error, benchmark.folders
        del benchmark  # the Space needs the GPU's memory
        gc.collect()
        torch.cuda.empty_cache()
        if error:
            raise BuildError(error)
        return str(folders[name])
    store = open_store(source)
    if (
        name.startswith("aotpress")
        and state_of(config.build_key(), store.listing(), detect()).status != "published"
    ):
        store = open_store(keep / "packages")
        (result,) = workflow.run([config], store, log.add, executor=run_in_worker)
        if result.error:
            raise BuildError(result.error)
    return str(store)


def _in_a_space(method: Callable[[], None], variables: Mapping[str, str], scratch: Path) -> SpaceResult:
    (file := scratch / "space.pickle").write_bytes(pickle.dumps(method))
    try:
        ended = subprocess.run(
            [sys.executable, "-c", _SCRIPT, file], env=os.environ | variables, stdout=2, check=False
        )
    finally:
        shutil.rmtree(variables["ZEROGPU_OFFLOAD_DIR"], ignore_errors=True)
    if not isinstance(result := pickle.loads(file.read_bytes()), SpaceResult):
        raise BuildError(f"Its Space ended with the status {ended.returncode}.")
    return result


def _random_loras(source: PipelineSource, rank: int, folder: Path) -> list[Path]:
    """On every linear layer in the blocks of the first denoiser."""
    targets = targets_of(source.outline(), source.config) if hasattr(source.cls, "load_lora_weights") else {}
    denoiser = next(iter(targets), "").partition(".")[0]
    shapes = {
        f"{path}.lora_{side}.weight": shape
        for prefix, target in targets.items()
        for path, layer in target.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear) and path.startswith(f"{denoiser}.")
        for side, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank)))
    }
    tensors = {
        key: torch.randn(shape, device=detect().device) * 0.2 * shape[1] ** -0.5
        for key, shape in shapes.items()
    }
    files = [folder / f"lora{index}.safetensors" for index in range(_LORAS if shapes else 0)]
    for index, file in enumerate(files):
        save_file({key: each.roll(index, 0).to("cpu", torch.bfloat16) for key, each in tensors.items()}, file)
    return files


def _with_speedups(results: list[SpaceResult]) -> list[SpaceResult]:
    for result in results:
        for kind in ("cold", "warm", "lora"):
            eager, own = (getattr(each, f"{kind}_seconds") for each in (results[0], result))
            setattr(result, f"{kind}_speedup", eager / own if eager and own and not result.error else None)
    return results
