"""Converted LoRAs, in files that a GPU worker reads with one copy.

They are on the disk because a worker that is running sees nothing that its parent makes later.
"""

from __future__ import annotations

import hashlib
import json
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..core.calls.call import dtype_name
from ..core.modules.components import components
from ..environment import cache_folder
from ..errors import ConfigError, Error, LoraError, summary
from ..events import redact
from ..hub.links import is_folder, model_repo
from ..version import __version__
from .conversion import converted, unwrapped
from .layers import Adapter

MAX_BYTES = 8e9
"""Beyond this, the files that were used longest ago are removed."""
_ALIGNMENT = 64
"""In elements."""
_SIZES = ("in_features", "out_features", "in_channels", "out_channels")
_SUFFIXES = (".safetensors", ".bin")


@dataclass(frozen=True, eq=False)
class Lora:
    """What `prepare_lora` returns. It is small, so it can be an argument of a `@spaces.GPU` function."""

    source: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


def prepare_lora(pipe: Any, source: str | os.PathLike[str], **options: Any) -> Lora:
    """Download and convert a LoRA for `set_loras`, without a GPU. Raises LoraError if it does not fit.

    `options` are those of `load_lora_weights`, such as `weight_name` or `load_into_transformer_2`.
    """
    file_of(pipe, layers_of(pipe), lora := Lora(os.fspath(source), options))
    return lora


def layers_of(pipe: Any) -> dict[str, nn.Module]:
    """By the paths that they have without peft's layers."""
    if not hasattr(pipe, "load_lora_weights"):
        raise ConfigError(f"A {type(pipe).__name__} cannot load LoRAs", "Pass a pipeline that can.")
    found: dict[str, nn.Module] = {}

    def visit(path: str, module: Any) -> None:
        found[path] = module = unwrapped(module)
        for name, child in module._modules.items():
            if child is not None:
                visit(f"{path}.{name}", child)

    for name, component in components(pipe).items():
        visit(name, component)
    return found


def file_of(pipe: Any, layers: Mapping[str, nn.Module], lora: Lora) -> Path:
    """It is made unless it is there."""
    try:
        source, options, version = _located(lora)
        key = repr([__version__, source, sorted(options.items()), version, _outline(pipe, layers)])
        file = cache_folder() / "loras" / f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"
        with suppress(OSError, SafetensorError), safe_open(file, "pt"):
            os.utime(file)
            return file
        _write(converted(pipe, source, options), file)
    except Exception as error:  # diffusers raises anything for a file that it does not know
        ours = error if isinstance(error, Error) else LoraError(_cause(error))
        raise LoraError(redact(f"The LoRA {lora.source} cannot be used: {ours.cause}"), ours.cure) from error
    return file


def read(file: Path, device: torch.device, scale: float) -> Iterator[tuple[str, Adapter]]:
    with safe_open(file, "pt") as opened:
        flat = {dtype: opened.get_tensor(dtype).to(device, copy=True) for dtype in opened.keys()}  # noqa: SIM118
        index = json.loads(opened.metadata()["layers"])
    for path, (own_scale, dtype, places) in index.items():
        down, up, *bias = (flat[dtype].as_strided(*place) for place in places)
        yield path, Adapter(down, up, own_scale * scale, *bias)


def _outline(pipe: Any, layers: Mapping[str, nn.Module]) -> object:
    """All that the conversion depends on."""
    with torch._C.DisableTorchFunction():  # ZeroGPU's emulation refuses to look at a packed weight
        dtypes = [
            weight.dtype for part in components(pipe).values() for weight in islice(part.parameters(), 1)
        ]
    return (
        type(pipe).__name__,
        dtypes,
        [(path, *map(vars(each).get, _SIZES)) for path, each in layers.items()],
    )


def _located(lora: Lora) -> tuple[str, dict[str, Any], object]:
    """As diffusers takes it, and with what tells it from an earlier LoRA of that name."""
    path, options = Path(lora.source).expanduser(), dict(lora.options)
    if path.is_file():
        path, options["weight_name"] = path.parent, path.name
    elif not path.is_dir():
        if is_folder(lora.source) or (path.suffix in _SUFFIXES and "://" not in lora.source):
            raise LoraError("there is no such file", "For one in a repo, give its link.")
        repo = model_repo(lora.source, or_a_folder=True)
        linked = {"revision": repo.revision, "weight_name": repo.path}
        options = {name: each for name, each in linked.items() if each} | options
        # That key is random, and shared with forks. So a repo is read once in each run of the program.
        return repo.id, options, bytes(multiprocessing.current_process().authkey)
    folder = path / options.get("subfolder", "")
    files = [folder / options["weight_name"]] if "weight_name" in options else sorted(folder.glob("*.*"))
    stats = map(Path.stat, files)
    return str(path.resolve()), options, [(each.st_ino, each.st_size, each.st_ctime_ns) for each in stats]


def _cause(error: Exception) -> str:
    """torch names the layer in the second line."""
    mismatch = next((line.strip() for line in str(error).splitlines() if "size mismatch" in line), None)
    return (mismatch or summary(error)).rstrip(".")


def _write(adapters: Mapping[str, Adapter], file: Path) -> None:
    """The tensors of one dtype become one, and the metadata has their shapes, strides and offsets."""
    pieces, sizes, index = defaultdict[str, list[Tensor]](list), defaultdict[str, int](int), {}
    for path, (down, up, scale, bias) in adapters.items():
        dtype, places = dtype_name(down.dtype), []
        for each in (each.detach().contiguous() for each in (down, up, bias) if each is not None):
            if not each.isfinite().all():
                raise LoraError(f"it has NaN or infinity for `{path}`", "Use another LoRA.")
            places.append((each.shape, each.stride(), sizes[dtype]))
            pieces[dtype] += (
                each.flatten().to(down.dtype),
                down.new_zeros(padding := -each.numel() % _ALIGNMENT),
            )
            sizes[dtype] += each.numel() + padding
        index[path] = scale, dtype, places
    file.parent.mkdir(parents=True, exist_ok=True)
    _make_room(file.parent)
    with TemporaryDirectory(dir=file.parent) as scratch:
        flat = {dtype: torch.cat(each) for dtype, each in pieces.items()}
        save_file(flat, written := Path(scratch, file.name), {"layers": json.dumps(index)})
        written.replace(file)


def _make_room(folder: Path) -> None:
    with suppress(FileNotFoundError):  # another process is at it
        files, total = {each: each.stat() for each in folder.glob("*.safetensors")}, 0
        for each in sorted(files, key=lambda each: -files[each].st_mtime):
            if (total := total + files[each].st_size) > MAX_BYTES:
                each.unlink()
