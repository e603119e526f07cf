"""Writes a config's pipeline as a quantised checkpoint, to a folder or to a model repo."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor, nn

from .. import sources
from ..compiler.quantize import quantized
from ..config import Config
from ..core.calls.call import dtype_name
from ..errors import ConfigError, StoreError
from ..events import Log
from ..format.checkpoint import FILE, SHARDS, CheckpointIndex, QuantizedComponent
from ..hub import requests
from ..hub.links import is_folder, model_repo
from ..precision.linear import QuantizedLinear
from ..precision.schemes import names_for
from ..sources.components import dtype_of
from ..store.hub import HubStore
from ..version import __version__

_ELSEWHERE = "Name a new folder or repo."


def write_checkpoint(config: Config, destination: str, public: bool, log: Log) -> str:
    """Needs no GPU. Returns where the checkpoint is."""
    if not config.quantize:
        raise ConfigError(f"{config.name} quantises nothing", "Name a precision that does, such as `-fast`.")
    if config.setup or config.guided:
        raise ConfigError(f"{config.name} is no plain diffusers pipeline, so a checkpoint could not hold it.")
    target = _folder_for(destination) if is_folder(destination) else _repo_for(destination, public, log)
    with target as (folder, where):
        source = sources.prepare(config, log)
        with log.stage(f"load {config.weights} weights"):
            pipe = source.load("cpu").model
        with log.stage("quantise and write"), quantized(pipe, config, restore=False):
            save(pipe, config, source.commit, folder)
    return where


def save(pipe: Any, config: Config, commit: str | None, folder: Path) -> None:
    """`pipe` is quantised already."""
    pipe.save_config(folder)
    parts, dtypes = {}, dict[str, str]()
    for name, part in pipe.components.items():
        if isinstance(part, nn.Module) and any(type(each) is QuantizedLinear for each in part.modules()):
            parts[name] = _save_quantized(part, folder / name)
        elif hasattr(part, "save_pretrained"):
            part.save_pretrained(folder / name)
            dtypes |= {name: dtype_name(dtype_of(name, config))} if isinstance(part, nn.Module) else {}
    index = CheckpointIndex(
        aotpress=__version__,
        config=config.name,
        model=config.model,
        model_commit=commit,
        dtypes=dtypes,
        quantized=parts,
    )
    (folder / FILE).write_text(index.model_dump_json(indent=1))


def _save_quantized(module: Any, folder: Path) -> QuantizedComponent:
    """With every buffer, so that the module computes just what it does now."""
    folder.mkdir()
    module.save_config(folder) if hasattr(module, "save_config") else module.config.save_pretrained(folder)
    if generation := getattr(module, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json")
    tensors: dict[str, Tensor] = {}
    first, tied = dict[int, str](), {}
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    for key, tensor in named:
        if first.setdefault(id(tensor), key) == key:
            tensors[key] = tensor.detach().contiguous()
        else:
            tied[key] = first[id(tensor)]
    shards = split_torch_state_dict_into_shards(tensors, filename_pattern=SHARDS).filename_to_tensors
    for file, keys in shards.items():
        save_file({key: tensors[key] for key in keys}, folder / file)
    weights = {path: each.weight for path, each in module.named_modules() if type(each) is QuantizedLinear}
    layers = {path: (min(names_for([each])), dtype_name(each.dtype)) for path, each in weights.items()}
    return QuantizedComponent(layers=layers, tied=tied, files=list(shards))


@contextmanager
def _folder_for(destination: str) -> Iterator[tuple[Path, str]]:
    """It appears whole, or not at all."""
    final = Path(destination).expanduser().resolve()
    try:
        if final.exists() and any(final.iterdir()):
            raise StoreError(f"{destination} is not empty", _ELSEWHERE)
        final.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=final.parent, prefix=f".{final.name}-") as scratch:
            (folder := Path(scratch, final.name)).mkdir()
            yield folder, str(final)
            folder.replace(final)
    except OSError as error:
        raise StoreError(f"Cannot write {destination}: {error.strerror or error}", _ELSEWHERE) from error


@contextmanager
def _repo_for(destination: str, public: bool, log: Log) -> Iterator[tuple[Path, str]]:
    repo, api = model_repo(destination, or_a_folder=True).id, HfApi(library_name="aotpress")
    store = HubStore(f"models/{repo}", private=not public)
    store.check_writable()
    if store.visibility():
        files = requests.call(f"read {repo}", partial(api.model_info, repo)).siblings or ()
        if {each.rfilename for each in files} - {".gitattributes", "README.md"}:
            raise StoreError(f"{repo} is not empty", _ELSEWHERE)
    with TemporaryDirectory() as scratch:
        yield (folder := Path(scratch)), store.url
        store.create()
        paths = (each for each in folder.rglob("*") if each.is_file())
        with log.stage(f"upload to {repo}"):
            added = [CommitOperationAdd(each.relative_to(folder).as_posix(), each) for each in paths]
            requests.call(
                f"write to {repo}",
                partial(api.create_commit, repo, added, commit_message="Add a quantised checkpoint"),
            )
