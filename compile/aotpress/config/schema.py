"""The keys of a config."""

from __future__ import annotations

import difflib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from ..environment import Environment, library_versions
from ..errors import ConfigError
from ..events import redact
from ..format.graph import Check
from ..format.manifest import BuildKey, Weights, digest
from ..format.record import Name
from ..format.tuning import Quality
from ..hub.links import is_folder, parse_repo
from ..paths import path_matches
from ..precision.attention import BACKENDS, FULL
from ..precision.plan import PrecisionPlan
from ..precision.presets import PRECISIONS
from ..precision.schemes import NONE, SCHEMES
from .mistakes import described
from .setup_files import setup_files

PRECISION_KEYS = ("precision", "precisions", "listed_precisions")
_DIM = re.compile(r"(?P<argument>[\w.*]+)\[(?P<dim>-?\d+)\]")
_SPELLINGS = {
    **{"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16"},
    **{"fp32": "float32", "f32": "float32", "float": "float32", "float8": "fp8", "8-bit": "8bit"},
}


def _canonical(value: Any) -> Any:
    """`BF16` and `torch.bfloat16` as `bfloat16`."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(word, word)


def _model(text: str) -> str:
    if is_folder(text := text.strip()):
        return text
    repo = parse_repo(text)
    if repo is None or repo.kind not in (None, "model"):
        raise ValueError(f"{text!r} is not a model. Write owner/name, or start a folder with ./ or /.")
    return repo.id


def _registered(kind: str, registry: Iterable[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in registry:
            raise ValueError(f"there is no {kind} named {name!r}. {suggestion(name, registry)}")
        return name

    return AfterValidator(check)


def _inside(path: str) -> str:
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"{path!r} leaves the model's folder. Write a path inside it.")
    return path


def _function(text: str) -> str:
    file, _, function = text.strip().replace("\\", "/").removesuffix("()").rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        raise ValueError(f"{text!r} is not a function in a file. Write it like file.py:function.")
    return f"{file}:{function}"


def _requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement. Write it like timm==1.0.19.") from None
    if redact(text) != text or re.search(r"://[^/]*:[^/]*@", text):
        raise ValueError("it holds a token or a password, and configs are published. Remove that.")
    return text.strip()


def _no_switch(value: Any) -> Any:
    """pydantic would take `true` for 1."""
    if isinstance(value, bool):
        raise ValueError("write a number.")
    return value


def _range(ends: tuple[int, int]) -> tuple[int, int]:
    if not 1 <= ends[0] < ends[1]:
        raise ValueError("write it as [low, high], with 1 <= low < high.")
    return ends


Arguments = dict[str, JsonValue]
_Range = Annotated[tuple[int, int], AfterValidator(_range)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_canonical)]
Model = Annotated[str, AfterValidator(_model)]
"""A Hub id or a folder."""
_Inside = Annotated[str, AfterValidator(_inside)]
_Scheme = Annotated[str, BeforeValidator(_canonical), _registered("scheme", [*SCHEMES, NONE])]
_Backend = Annotated[str, BeforeValidator(_canonical), _registered("attention backend", [*BACKENDS, FULL])]
_Precision = Annotated[str, _registered("precision", PRECISIONS)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _knows_its_keys(cls, table: Any) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in table if isinstance(table, dict) else ():
            if key in keys:
                continue
            cure = suggestion(key, [*keys, "extends"] if cls is Config else keys)
            if key in (*Config.model_fields, "extends"):
                cure = "It belongs at the top, above the first table."
            raise ValueError(f"unknown key `{key}`. {cure}")
        return table


class _ModelTable(_Table):
    model: Model | None = None
    revision: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _reads_a_link(cls, table: Any) -> Any:
        """A pasted link may name a revision too, and a component's folder."""
        repo = parse_repo(str(table.get("model"))) if isinstance(table, dict) else None
        linked = {"revision": repo.revision, "subfolder": repo.path} if repo else {}
        given = {key: value for key, value in linked.items() if value and key in cls.model_fields}
        return given | table if given else table


class Component(_ModelTable):
    """One part of a pipeline, taken from elsewhere or made differently."""

    subfolder: _Inside | None = None
    cls: str | None = Field(None, alias="class")
    dtype: Dtype | None = None
    settings: Arguments = {}
    """For a scheduler: values that replace those of its config."""


class Download(_ModelTable):
    """A repo that `setup` reads."""

    model: Model
    files: tuple[str, ...] = ("*",)
    """Patterns, in which `*` also matches a slash."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_one_id(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value


class Axis(_Table):
    dims: tuple[str, ...] = Field(min_length=1)
    """Like `hidden_states[1]`. The first has the axis's size; the others only vary with it."""
    range: _Range
    targets: tuple[str, ...] = ()
    """The only ones that have it, for dims whose names other targets use too."""
    per_sample: bool = False
    """For a batch axis: the graph is built for one sample, and called once for each."""
    max_product: dict[str, PositiveInt] = {}
    """By the name of another axis, the most that the two sizes may be when multiplied, as for an area."""
    optional: bool = False
    """It is no error if no call has it, as when a config that extends this one has other targets."""

    @field_validator("dims")
    @classmethod
    def _are_dims(cls, dims: tuple[str, ...]) -> tuple[str, ...]:
        for dim in dims:
            if not _DIM.fullmatch(dim):
                raise ValueError(
                    f"{dim!r} is not an argument and a dimension. Write it like hidden_states[1]."
                )
        return dims

    @property
    def refs(self) -> list[tuple[str, int]]:
        return [
            (match["argument"], int(match["dim"])) for match in filter(None, map(_DIM.fullmatch, self.dims))
        ]


class Gate(_Table):
    """Bounds on top of the usual one. None can loosen it."""

    error: PositiveFloat | None = None
    maxdiff: dict[str, PositiveFloat] = {}
    """By output. `*` stands for all of them."""
    quantization_error: PositiveFloat | None = None
    """The bound on a graph's error against the unquantised module."""
    psnr: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_no_switch)] | None = None
    """The least that the AOTI sample must have against the unquantised eager one, in decibels."""
    ssim: Annotated[float, Field(gt=0, le=1), BeforeValidator(_no_switch)] | None = None

    @property
    def quality(self) -> Quality | None:
        return Quality(psnr=self.psnr, ssim=self.ssim) if self.psnr or self.ssim else None

    @field_validator("maxdiff", mode="before")
    @classmethod
    def _may_be_one_number(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"*": value}

    def tightened(self, check: Check) -> Check:
        limits = [limit for output, limit in self.maxdiff.items() if self.names(output, check)]
        bound = min(check.bound, self.error or check.bound)
        return Check.model_validate(dict(check, bound=bound, maxdiff_bound=min(limits, default=None)))

    @staticmethod
    def names(output: str, check: Check) -> bool:
        return output == "*" or check.output in (output, f"output.{output}")


class Search(_Table):
    """How the precision `tuned` finds its plan."""

    enabled: bool = False
    prompts: tuple[str, ...] = Field(default=(), min_length=2)
    """In turn for the search and for the check of its result. By default, some of general kinds."""
    samples: Annotated[int, Field(ge=1, le=32)] = 2
    """For each of the two."""
    sparsity: bool | float | None = None
    """True insists on the option, and false leaves it out. A number fixes the share of visited tiles."""
    cache: bool | float | None = None
    """Likewise. A number fixes the share of cached steps."""

    @field_validator("sparsity", "cache", mode="before")
    @classmethod
    def _is_a_switch_or_a_share(cls, value: Any) -> Any:
        if not (isinstance(value, bool | None) or (isinstance(value, float) and 0 < value < 1)):
            raise ValueError("write true, false, or a share between 0 and 1, such as 0.5.")
        return value

    @property
    def is_fixed(self) -> bool:
        """Then nothing is searched, and an option without a number is off."""
        return isinstance(self.sparsity, float) or isinstance(self.cache, float)

    def allows(self, option: str) -> bool:
        setting = getattr(self, option)
        return isinstance(setting, float) if self.is_fixed else setting is not False

    @model_validator(mode="after")
    def _fixes_both_or_none(self) -> Search:
        if self.is_fixed and True in (self.sparsity, self.cache):
            raise ValueError(
                "with a number for one option nothing is searched. Give the other one a number too."
            )
        return self


class Video(_Table):
    fps: PositiveInt = 16
    seconds: PositiveFloat | None = None
    """The length of examples that give no `num_frames`."""


class Adm(_Table):
    """The ADM UNet's architecture. The defaults are those of the 512 px ImageNet model."""

    file: _Inside = "512x512_diffusion_uncond_finetune_008100.pt"
    size: PositiveInt = 512
    width: PositiveInt = 256
    multipliers: tuple[PositiveFloat, ...] = (0.5, 1, 1, 2, 2, 4, 4)
    blocks: PositiveInt = 2
    attention_sizes: tuple[PositiveInt, ...] = (32, 16, 8)
    head_width: PositiveInt = 64


class Guided(_Table):
    """Makes the config's model a CLIP-guided sampler, with `model` as its UNet."""

    backbone: Model | None = None
    adm: Adm | None = None
    """Without it, `model` holds a diffusers UNet and its scheduler."""
    cutouts: PositiveInt = 16
    smallest_cutout: PositiveInt | None = None
    capture_at: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field((0.5, 0.8), min_length=1)
    """The steps that are traced and verified, from 0 (the last) to 1 (the noisiest)."""


class Gpu(_Table):
    """What a build needs of a GPU."""

    size: Annotated[Literal["large", "xlarge"], BeforeValidator(_canonical)] = "large"
    seconds: PositiveInt = 200
    weights_gb: PositiveFloat | None = None
    """The size of the loaded model, for a plan that uses no network."""
    working_gb: PositiveFloat = 2
    """What a build needs at its peak, beyond the size of the loaded model."""


class Config(_ModelTable):
    """Without a `model` or a `setup`, the weights are random."""

    name: Name
    description: str = ""
    pipeline: str | None = None
    """A diffusers class. By default, the one that the model names."""
    dtype: Dtype = "bfloat16"
    components: dict[str, Component] = {}
    setup: Annotated[str, AfterValidator(_function)] | None = None
    """`file.py:function`. The function makes the model, in place of the keys that describe one."""
    downloads: tuple[Download, ...] = ()
    requirements: tuple[Annotated[str, AfterValidator(_requirement)], ...] = ()
    """What a Job installs for `setup`."""
    guided: Guided | None = None
    video: Video | None = None
    targets: tuple[str, ...] | None = Field(None, min_length=1)
    auxiliary: tuple[str, ...] = ()
    """More modules to compile, such as a VAE's. A package has their graphs only if those measure faster."""
    quantize: dict[str, _Scheme] = {}
    """By module path. `targets` stands for the targets."""
    attention: _Backend = FULL
    """The backend that the targets' attention runs in, wherever that measures faster."""
    precision: _Precision | None = None
    """The one that has been laid over the other keys."""
    precisions: dict[_Precision, dict[str, JsonValue]] = {}
    """For each precision, the keys in which this model departs from it."""
    listed_precisions: tuple[_Precision, ...] = tuple(PRECISIONS)
    """Those that `list`, `--all` and the page offer. The others are built when they are named."""
    examples: tuple[Arguments, ...] = ()
    """Calls of the pipeline. The first is also the sample, and the size that kernels are tuned for."""
    capture_steps: PositiveInt = 2
    axes: dict[Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$")], Axis] = {}
    lora: bool | None = None
    """Whether the package serves unfused LoRAs. By default it does for a denoiser that can load them."""
    gate: Gate = Gate()
    tuning: Search = Search()
    inductor: dict[str, bool | int | float | str] = {}
    passes: dict[str, bool] = {}
    """Switches by name. `*` stands for the passes that are not named, and all are on by default."""
    random: dict[str, JsonValue] = {}
    """The pipeline's arguments when its weights are random. A table with a `class` is an object to make."""
    full_size: dict[str, JsonValue] = {}
    """Laid over `random`, it gives the parts that are cut down there their real size."""
    gpu: Gpu = Gpu()

    _text: str = PrivateAttr("")
    _file: Path = PrivateAttr(Path("config.toml"))
    _randomised: bool = PrivateAttr(False)
    _setup_files: dict[str, bytes] = PrivateAttr(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _is_not_the_card(cls, name: str) -> str:
        if name.lower() == "readme.md":
            raise ValueError("a store keeps its card under this name. Choose another.")
        return name

    @field_validator("axes", mode="before")
    @classmethod
    def _may_be_cleared(cls, axes: Any) -> Any:
        return {name: each for name, each in axes.items() if each != {}} if isinstance(axes, dict) else axes

    @field_validator("axes")
    @classmethod
    def _has_one_batch(cls, axes: dict[str, Axis]) -> dict[str, Axis]:
        batches = {name: axis.targets for name, axis in axes.items() if axis.per_sample}
        for targets in batches.values():
            if len(names := [name for name, each in batches.items() if each == targets]) > 1:
                raise ValueError(f"{' and '.join(names)} have `per_sample`. Keep it on the batch axis alone.")
        return axes

    @field_validator("axes")
    @classmethod
    def _multiplies_known_axes(cls, axes: dict[str, Axis]) -> dict[str, Axis]:
        for name, axis in axes.items():
            for other, most in axis.max_product.items():
                if other == name or other not in axes:
                    cure = suggestion(other, axes.keys() - {name})
                    raise ValueError(f"`max_product` of {name} names no other axis with `{other}`. {cure}")
                (low, high), (its_low, its_high) = axis.range, axes[other].range
                if most < (least := max(low * its_high, high * its_low)):
                    raise ValueError(
                        f"`max_product` of {name} cuts off the end of a range. Write {least} or more."
                    )
        return axes

    @field_validator("precisions")
    @classmethod
    def _keeps_the_model(cls, precisions: dict[str, Arguments]) -> dict[str, Arguments]:
        keys = cls.model_fields.keys() - {"name", "model", "revision", "setup", *PRECISION_KEYS}
        for key in {key for each in precisions.values() for key in each} - keys:
            raise ValueError(f"a precision has no key `{key}`. {suggestion(key, keys)}")
        return precisions

    @field_validator("quantize", mode="before")
    @classmethod
    def _may_be_one_scheme(cls, value: Any) -> Any:
        return {"targets": value} if isinstance(value, str) else flat(value)

    @field_validator("passes", mode="before")
    @classmethod
    def _may_be_one_switch(cls, value: Any) -> Any:
        return ({} if value else {"*": False}) if isinstance(value, bool) else value

    @field_validator("inductor", mode="before")
    @classmethod
    def _names_no_program(cls, value: Any) -> Any:
        options = flat(value)
        for name, setting in options.items() if isinstance(options, dict) else ():
            if isinstance(setting, str) and not re.fullmatch(r"[A-Z_,]+", setting):
                raise ValueError(f"`{name}` takes a number, true or false, or backends like ATEN,TRITON.")
        return options

    @model_validator(mode="after")
    def _bounds_only_what_it_has(self) -> Config:
        if self.gate.quantization_error and not any(self.plan.loss):
            raise ValueError("`gate.quantization_error` bounds nothing without `quantize` or `attention`.")
        if self.attention == "sparse" and not self.tuning.enabled:
            raise ValueError("sparse attention needs a tuned plan. Use the precision `tuned`.")
        if (self.downloads or self.requirements) and not self.setup:
            raise ValueError("`downloads` and `requirements` are for a `setup`. Add one, or remove them.")
        return self

    @property
    def text(self) -> str:
        """The file as its author wrote it."""
        return self._text

    @property
    def file(self) -> Path:
        """The file that has `text`. It has another name than the config, if that is one of its precisions."""
        return self._file

    @property
    def weights(self) -> Weights:
        return "random" if self._randomised or not (self.model or self.setup) else "real"

    @property
    def is_randomised(self) -> bool:
        """Whether `--random-weights` has replaced its checkpoints."""
        return self._randomised

    def read_from(self, text: str, file: Path) -> Config:
        copy = self.model_copy()
        copy._text, copy._file = text, file
        if self.setup:
            copy._setup_files = setup_files(copy.setup_file)
        return copy

    @property
    def setup_file(self) -> Path:
        return self.path(str(self.setup).rpartition(":")[0])

    @property
    def setup_files(self) -> dict[str, bytes]:
        """As they were when the config was read, by their paths beside `setup_file`."""
        return self._setup_files

    @property
    def portable_setup(self) -> dict[str, str]:
        """The key `setup`, if it is set, for a config that is beside the file."""
        return {"setup": self.setup.rpartition("/")[2]} if self.setup else {}

    def randomised(self) -> Config:
        if self.setup:
            raise ConfigError(f"{self.name} gets its weights from `setup`. Leave out --random-weights.")
        copy = self.model_copy()
        copy._randomised = True
        return copy

    def at_full_size(self) -> Config:
        known = {name: each for name, each in self.full_size.items() if name in self.random}
        return self.model_copy(update={"random": merged(self.random, known)})

    def path(self, text: str) -> Path:
        """A path that the file mentions, which is relative to the file."""
        return found_path(text, self._file.parent)

    @property
    def plan(self) -> PrecisionPlan:
        """Its rules may still have the word `targets`."""
        return PrecisionPlan(quantization=self.quantize, attention=self.attention)

    def with_plan(self, plan: PrecisionPlan) -> Config:
        return self.model_copy(update={"quantize": plan.quantization, "attention": plan.attention})

    def fitted_to(self, environment: Environment) -> Config:
        """A tuned config without what cannot run there. On a CPU, quantising would gain no time."""
        if not self.tuning.enabled:
            return self
        plan = self.plan
        quantizes = environment.cuda and all(each.runs_on(environment) for each in plan.schemes)
        attention = self.attention if plan.backend and plan.backend.runs_on(environment) else FULL
        return self.with_plan(
            PrecisionPlan(quantization=self.quantize if quantizes else {}, attention=attention)
        )

    def axes_of(self, target: str) -> dict[str, Axis]:
        """An axis that names the module takes the place of one without `targets` that has the same dim."""
        own = [
            axis
            for axis in self.axes.values()
            if any(path_matches(each, target) for each in axis.targets or ())
        ]
        taken = {dim for axis in own for dim in axis.dims}
        return {
            name: axis
            for name, axis in self.axes.items()
            if axis in own or (not axis.targets and taken.isdisjoint(axis.dims))
        }

    def settings(self) -> dict[str, Any]:
        """What decides the package. Defaults are left out, so that a new key outdates nothing."""
        cosmetic = {"name", "description", "full_size", "gpu", *PRECISION_KEYS}
        table = self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=cosmetic)
        files = {name: hashlib.sha256(content).hexdigest() for name, content in self._setup_files.items()}
        return table | self.portable_setup | ({"setup_files": files} if files else {})

    def build_key(self, max_autotune: bool = False, stock: bool = False) -> BuildKey:
        return BuildKey(
            name=self.name,
            config_hash=digest(self.settings()),
            weights=self.weights,
            max_autotune=max_autotune,
            stock_format=stock,
            libraries=library_versions(["diffusers", "transformers"]),
        )


def validated(table: dict[str, Any], label: str) -> Config:
    try:
        return Config.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        place = f" in `{'.'.join(map(str, first['loc']))}`" if first["loc"] else ""
        raise ConfigError(redact(f"{label}{place}: {described(first)}")) from None


def found_path(text: str | Path, folder: Path) -> Path:
    if "\0" in str(text):
        raise ConfigError(f"The path {str(text)!r} has a NUL character in it. Remove that.")
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise ConfigError(
            f"The path {text} starts with the home of no user. Write ~/ for your own."
        ) from None


def suggestion(wrong: str, valid: Iterable[str], list_all: bool = True) -> str:
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(wrong.lower(), choices, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(choices)}." if list_all else "Check its spelling."


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, but an empty one clears what it inherits."""
    tables = [
        key
        for key, value in changes.items()
        if isinstance(value, dict) and value and isinstance(base.get(key), dict)
    ]
    return base | changes | {key: merged(base[key], changes[key]) for key in tables}


def flat(value: Any) -> Any:
    """TOML reads an unquoted `a.b = 1` as a table in a table."""
    if not isinstance(value, dict):
        return value
    joined: dict[str, Any] = {}
    for key, item in value.items():
        inner = flat(item)
        joined |= (
            {f"{key}.{name}": each for name, each in inner.items()}
            if isinstance(inner, dict)
            else {key: item}
        )
    return joined
