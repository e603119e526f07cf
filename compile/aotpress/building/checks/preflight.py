"""Whether a build can succeed on a machine. Every way to build asks this before it downloads or pays."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from ...compiler import passes
from ...environment import Environment, library_versions, on_zerogpu
from ...errors import ConfigError, SetupError
from ...events import Log
from ...format.manifest import BuildKey
from . import doctor
from .estimate import CAPS, NO_TOKEN_CURE, Account, Estimate

if TYPE_CHECKING:
    from ...config import Config
    from ...sources.base import ModelSource

ZEROGPU_GIB = {"large": 47, "xlarge": 95}
_AS_A_JOB = "build it as a Job: choose Jobs on the page, or use `aotpress jobs`."


@dataclass(frozen=True)
class Requirements:
    """What a config's model needs, as far as that is known. Sizes are in bytes."""

    dtype: str | None = None
    weights: float = 0
    download: float = 0
    time: Estimate | None = None

    @classmethod
    def stated(cls, config: Config) -> Requirements:
        """What the config says, which takes no network."""
        weights = 1e9 * (config.gpu.weights_gb or 0) * (config.weights == "real")
        return cls(config.dtype, weights, download=weights)


@dataclass(frozen=True)
class Machine:
    """Where the build is to run. Sizes are in bytes."""

    name: str
    environment: Environment
    memory: float = math.inf
    """The memory of the device that it compiles for."""
    disk: float = math.inf
    account: Account | None = None
    """On ZeroGPU."""
    other_gpu: str = "Use another GPU, or build it with `aotpress jobs`."
    more_disk: str = "Free some, or point HF_HOME at a larger disk."

    @classmethod
    def here(cls, environment: Environment, size: str = "large", account: Account = "pro") -> Machine:
        if on_zerogpu():
            xlarge = 'set `size = "xlarge"` under [gpu], or ' * (size == "large")
            return cls(
                f"a ZeroGPU of size {size}",
                environment,
                2**30 * ZEROGPU_GIB[size],
                account=account,
                other_gpu=f"You can {xlarge}{_AS_A_JOB}",
                more_disk=f"A Space that takes more is ended. You can {_AS_A_JOB}",
            )
        if not environment.cuda:
            import psutil  # which the base install lacks

            return cls(
                "this machine", environment, psutil.virtual_memory().total + psutil.swap_memory().total
            )
        import torch

        return cls(environment.hardware, environment, torch.cuda.get_device_properties().total_memory)


def check(config: Config, build_key: BuildKey, machine: Machine, needs: Requirements) -> None:
    """Uses no network, and imports no torch."""
    _options(config, build_key)
    _hardware(config, machine, needs)
    _room(config, machine, needs)
    if machine.account and needs.time:
        _time(config, build_key, machine.account, needs.time)


def check_here(config: Config, build_key: BuildKey, machine: Machine, needs: Requirements) -> None:
    """All that, and the compiler and the libraries of this machine."""
    check(config, build_key, machine, needs)
    doctor.require_machine(machine.environment)
    check_inductor_options(config, machine.environment)
    config.fitted_to(machine.environment).plan.require_support(machine.environment)
    for each in map(Requirement, config.requirements):
        if (not each.marker or each.marker.evaluate()) and not library_versions([each.name]):
            raise SetupError(
                f"{config.name} needs {each.name}. Install it, or on a Space add it to requirements.txt."
            )
    if build_key.stock_format and not find_spec("spaces"):
        raise SetupError("The stock format is verified through `spaces`. Run `pip install spaces`.")


def check_inductor_options(config: Config, environment: Environment) -> None:
    """Only the installed torch can be asked which it has."""
    if config.inductor and environment.torch == metadata.version("torch").partition("+")[0]:
        from ...compiler.inductor.generate import inductor_options

        inductor_options(environment, config)


def measure(config: Config, log: Log) -> Requirements:
    """From the listing of the model's repo, and its config files."""
    from ... import sources  # takes seconds
    from .paths import checked_weight_bytes

    source = sources.plan(config, downloader := sources.Downloader(config, log))
    return Requirements(config.dtype, checked_weight_bytes(config, source), downloader.size)


def checked_source(
    config: Config, build_key: BuildKey, machine: Machine, time: Estimate, log: Log
) -> tuple[ModelSource, int]:
    """The config's model, downloaded to this machine once all has been found to fit, and its bytes."""
    from ... import sources
    from .paths import checked_weight_bytes

    check_here(config, build_key, machine, Requirements(config.dtype, time=time))
    source = sources.plan(config, downloader := sources.Downloader(config, log))
    weights = checked_weight_bytes(config, source)
    if downloader.size:
        machine = replace(machine, disk=downloader.capacity())
    _room(config, machine, Requirements(config.dtype, weights, downloader.size))
    downloader.finish()
    return source, weights


def _options(config: Config, build_key: BuildKey) -> None:
    passes.require_known(config.passes)
    if build_key.stock_format and (any(config.plan.loss) or config.tuning.enabled):
        raise ConfigError(
            "The stock loader does not quantise. Leave out the stock format, and use `aotpress.load`."
        )
    if config.tuning.enabled and config.tuning.sparsity and config.attention != "sparse":
        raise ConfigError(f"{config.name} has `tuning.sparsity` and another `attention`. Remove one of them.")
    if config.tuning.enabled and config.guided and (config.tuning.sparsity or config.tuning.cache):
        raise ConfigError(
            "The guided sampler can have neither `tuning.sparsity` nor `tuning.cache`. Remove it."
        )
    if build_key.stock_format and config.guided:
        raise ConfigError("The stock format is for diffusers pipelines. Leave out the stock format.")


def _hardware(config: Config, machine: Machine, needs: Requirements) -> None:
    environment = machine.environment
    found = f"and {machine.name} is {environment.architecture}. {machine.other_gpu}"
    # A search leaves out what cannot run, unless the config insists on it.
    insisted = [config.plan.backend] if config.tuning.enabled and config.tuning.sparsity else []
    for part in filter(None, (*config.fitted_to(environment).plan.parts, *insisted)):
        if not part.runs_on(environment):
            raise SetupError(f"{config.name} uses {part.label}. {part.requirement}, {found}")
    if needs.dtype == "bfloat16" and not environment.has_bfloat16:
        raise SetupError(f"{config.name} is in bfloat16. Inductor compiles that for sm80 or newer, {found}")


def _room(config: Config, machine: Machine, needs: Requirements) -> None:
    if needs.weights and needs.weights + 1e9 * config.gpu.working_gb > machine.memory:
        raise SetupError(
            f"{config.name} has {needs.weights / 1e9:.0f} GB of weights and needs {config.gpu.working_gb:g} "
            f"GB more to work, and {machine.name} has {machine.memory / 1e9:.0f} GB of memory. "
            f"{machine.other_gpu}"
        )
    if needs.download > machine.disk:
        raise SetupError(
            f"{config.name} needs {needs.download / 1e9:.1f} GB of disk, and "
            f"{max(machine.disk, 0) / 1e9:.1f} GB can be had. {machine.more_disk}"
        )


def _time(config: Config, build_key: BuildKey, account: Account, time: Estimate) -> None:
    if (least := time.quota(time.longest_part)) <= CAPS[account]:
        return
    who, cure = {
        "anonymous": ("a request without a ZeroGPU token", NO_TOKEN_CURE),
        "free": ("a free account", "Have a maintainer with a PRO account start it."),
        "pro": (
            "any account",
            "Leave out max_autotune." if build_key.max_autotune else "Shorten its examples.",
        ),
    }[account]
    raise SetupError(
        f"{config.name} needs at least {least} s of ZeroGPU quota in one call, and {who} gets "
        f"{CAPS[account]} s at most. {cure} Or lower `seconds` under [gpu] if that is too high, "
        f"or {_AS_A_JOB}"
    )
