"""A model that its author's Python makes. The code runs in `load` alone, which is in the build's worker."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from ..config import Arguments, Config, Video
from ..core.calls.call import dtype_name
from ..core.modules.components import components
from ..errors import ConfigError
from .arguments import arguments
from .base import SampledWorkload
from .downloads.checkpoints import Downloader
from .samples import SEED, Sample, with_prompt
from .setup_code import run_setup

_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class SetupSource:
    config: Config
    commit: str | None
    """The commit of `model`, if that is among the downloads."""

    @classmethod
    def plan(cls, config: Config, downloader: Downloader) -> SetupSource:
        commits: dict[str | None, str | None] = {}
        for download in config.downloads:
            repo = downloader.open(download.model, download.revision)
            for pattern in download.files if repo.commit else ():
                if not (names := [name for name in repo.sizes if fnmatch(name, pattern)]):
                    raise ConfigError(f"{repo.model} has no file like {pattern!r}. Check `downloads`.")
                downloader.want(repo, "", names)
            commits[download.model] = repo.commit
        for example in config.examples:
            arguments(example, config, "cpu")
        return cls(config, commits.get(config.model))

    def weight_bytes(self) -> int:
        return int(1e9 * (self.config.gpu.weights_gb or 0))

    def load(self, device: str, on_component: Callable[[str], None] = lambda _: None) -> SampledWorkload:
        on_component(str(self.config.setup))
        model = run_setup(self.config)
        if not (isinstance(model, nn.Module) or isinstance(getattr(model, "components", None), dict)):
            raise ConfigError(
                f"`{self.config.setup}` returns an object of class {type(model).__name__}. "
                "Return a pipeline or an nn.Module."
            )
        for part in components(model).values():
            part.eval()
        config = self.config.model_copy(update={"dtype": _dtype_of(model, self.config)})
        if isinstance(model, nn.Module):
            return ModuleWorkload(_with_known_arguments(model, model.forward, config).to(device), config)
        from .pipeline import PipelineWorkload  # imports diffusers, which a plain module does not need

        model.set_progress_bar_config(disable=True)
        return PipelineWorkload(_with_known_arguments(model, model, config).to(device), config)


@dataclass(frozen=True)
class ModuleWorkload:
    may_be_interrupted: ClassVar[bool] = True
    model: Any
    config: Config

    def examples(self, seed: int) -> Sequence[Callable[[], object]]:
        return [partial(self._run, example, seed) for example in self.config.examples]

    def sample(self, seed: int = SEED, prompt: str | None = None) -> Sample | None:
        output = self._run(with_prompt(self.config.examples[0], prompt), seed)
        return Sample.of(output, (self.config.video or Video()).fps)

    def request(self, steps: int) -> Callable[[], object]:
        calls = [self._call(self.config.examples[0], SEED) for _ in range(steps)]
        return lambda: [call() for call in calls]

    def _run(self, example: Arguments, seed: int) -> object:
        return self._call(example, seed)()

    def _call(self, example: Arguments, seed: int) -> Callable[[], object]:
        torch.manual_seed(seed)
        device = next((each.device for each in self.model.parameters()), "cpu")
        given = arguments(example, self.config, device)
        return torch.no_grad()(lambda: self.model(**given))


def _dtype_of(model: Any, config: Config) -> str:
    """For the tensors of the examples: that of most of the weights."""
    counts: Counter[str] = Counter()
    for weight in (each for part in components(model).values() for each in part.parameters()):
        counts[dtype_name(weight.dtype)] += weight.numel()
    return next((name for name, _ in counts.most_common() if name in _DTYPES), config.dtype)


def _with_known_arguments(model: Any, function: Callable[..., Any], config: Config) -> Any:
    signature = inspect.signature(function)
    for example in config.examples:
        try:
            signature.bind(**example)
        except TypeError as error:
            raise ConfigError(
                f"{config.name}: an example does not fit {type(model).__name__} ({error}). "
                f"It takes: {', '.join(signature.parameters)}."
            ) from None
    return model
