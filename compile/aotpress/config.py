"""A model's config: one TOML file, read and validated."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from .environment import library_versions
from .errors import ConfigError, SetupError
from .manifest import MAX_BYTES, NAME_PATTERN, Name, Recipe, Weights, digest

if sys.version_info < (3, 11):
    raise SetupError("Building needs Python 3.11 or newer. Python 3.10 can only load packages.")

import tomllib

Arguments = dict[str, JsonValue]
GpuSize = Literal["large", "xlarge"]

_DIM = re.compile(r"(?P<argument>[\w.*]+)\[(?P<dim>-?\d+)\]")


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _knows_its_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key `{key}`. {suggestion(key, cls.model_fields)}")
        return table


class Axis(_Table):
    dims: tuple[str, ...] = Field(min_length=1)
    """Like `hidden_states[1]`. The first has the axis's size; the others only vary with it."""
    range: tuple[int, int]

    @field_validator("dims")
    @classmethod
    def _are_dims(cls, dims: tuple[str, ...]) -> tuple[str, ...]:
        for dim in dims:
            if not _DIM.fullmatch(dim):
                raise ValueError(
                    f"{dim!r} is not an argument and a dimension. Write it like hidden_states[1]."
                )
        return dims

    @field_validator("range")
    @classmethod
    def _is_a_range(cls, ends: tuple[int, int]) -> tuple[int, int]:
        if not 1 <= ends[0] < ends[1]:
            raise ValueError("write it as [low, high], with 1 <= low < high.")
        return ends

    @property
    def places(self) -> list[tuple[str, int]]:
        return [
            (match["argument"], int(match["dim"])) for match in filter(None, map(_DIM.fullmatch, self.dims))
        ]


class Gpu(_Table):
    """What a build asks ZeroGPU for."""

    size: GpuSize = "large"
    seconds: int = Field(default=300, gt=0)


class Config(_Table):
    name: Name
    description: str = ""
    model: str | None = None
    """A Hub id or a folder. Without one, the weights are random."""
    revision: str | None = None
    pipeline: str | None = None
    """A diffusers class. By default, the one that the model names."""
    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    targets: tuple[str, ...] | None = Field(None, min_length=1)
    examples: tuple[Arguments, ...] = ()
    """Calls of the pipeline. The first is also the sample, and the size that kernels are tuned for."""
    capture_steps: int = Field(2, gt=0)
    axes: dict[Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$")], Axis] = {}
    random: dict[str, JsonValue] = {}
    """The pipeline's arguments when its weights are random. A table with a `class` is an object to make."""
    gpu: Gpu = Gpu()

    _text: str = PrivateAttr("")
    _folder: Path = PrivateAttr(default_factory=Path)
    _randomised: bool = PrivateAttr(False)

    @property
    def text(self) -> str:
        """The file as its author wrote it."""
        return self._text

    @property
    def weights(self) -> Weights:
        return "random" if self._randomised or self.model is None else "real"

    def randomised(self) -> Config:
        copy = self.model_copy()
        copy._randomised = True
        return copy

    def path(self, text: str) -> Path:
        """A path that the file mentions, which is relative to the file."""
        return self._folder / Path(text).expanduser()

    def settings(self) -> dict[str, Any]:
        """What decides the package. Defaults are left out, so that a new key outdates nothing."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"name", "description", "gpu"})

    def recipe(self, max_autotune: bool = False) -> Recipe:
        return Recipe(
            name=self.name,
            config_hash=digest(self.settings()),
            weights=self.weights,
            max_autotune=max_autotune,
            libraries=library_versions(("diffusers", "transformers")),
        )


def shipped() -> dict[str, Path]:
    """The configs that come with aotpress: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "models" if (package / "models").is_dir() else package.parents[1] / "models"
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def read_config(reference: str | Path) -> Config:
    """`reference` is the name of a shipped config, or the path of a TOML file."""
    path = _locate(reference, Path())
    text = _read(path)
    table = {**_resolved(text, path, ()), "name": path.stem}
    if not re.fullmatch(NAME_PATTERN, path.stem):
        raise ConfigError(
            f"{path.name}: a package takes its file's name. Use letters, digits, `.`, `_` and `-`."
        )
    config = validated(table, path.name)
    if not config.examples:
        raise ConfigError(
            f"{path.name} has no example. Add an [[examples]] table with the pipeline's arguments."
        )
    if config.model is None and not (config.random and config.pipeline):
        raise ConfigError(f'{path.name} names no model. Add `model = "owner/name"`.')
    config._text, config._folder = text, path.parent.absolute()
    return config


def validated(table: dict[str, Any], label: str) -> Config:
    try:
        return Config.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        place = f" in `{'.'.join(map(str, first['loc']))}`" if first["loc"] else ""
        raise ConfigError(f"{label}{place}: {first['msg'].removeprefix('Value error, ')}") from None


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(wrong.lower(), choices, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(choices)}."


def _locate(reference: str | Path, folder: Path) -> Path:
    if isinstance(reference, Path) or reference.lower().endswith(".toml"):
        return folder / Path(reference).expanduser()
    if reference not in (configs := shipped()):
        raise ConfigError(f"There is no config named {reference!r}. {suggestion(reference, configs)}")
    return configs[reference]


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than 1 MB, so it is not a config.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not text. Save it as UTF-8.") from None


def _resolved(text: str, path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """The file's table, laid over that of the config it extends."""
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path.name} is not valid TOML: {error}.") from None
    if "extends" not in table:
        return table
    parent = _locate(str(table.pop("extends")), path.parent).resolve()
    if parent in children:
        raise ConfigError(f"{path.name} extends itself. Remove one `extends`.")
    return _merged(_resolved(_read(parent), parent, (*children, parent)), table)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    tables = [key for key in changes if isinstance(base.get(key), dict) and isinstance(changes[key], dict)]
    return base | changes | {key: _merged(base[key], changes[key]) for key in tables}
