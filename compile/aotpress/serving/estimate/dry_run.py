"""Runs a request on a shallow copy of the model, whose patched modules only forecast their calls.

It takes one denoising step, and counts that for all of them.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from operator import add
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import _pop_mode_temporarily

from ...core.calls.call import Call
from ...core.calls.containers import Stateful
from ...core.collector import without_collections
from ...core.modules.components import components
from ...core.modules.forward import PATCHED
from ...errors import summary
from ...precision.schedule import Schedule
from ..guard.guard import Guard, guard_of
from ..lossy.plan import plan_of
from .forecast import Forecaster, UnknownError
from .meta import MetaMode, meta

T = TypeVar("T")

_HOOKS = (*PATCHED, "_hf_hook", "_diffusers_hook", "_all_hooks", "_compiled_call_impl")
_WITH_EFFECTS = ("callback", "callback_on_step_end", "generator")
"""Arguments that a dry run leaves out."""


class Work(NamedTuple):
    """What the time of a request goes by."""

    module_seconds: float = 0
    """Spent in the patched modules, compiled or eager, by the build's timings."""
    calls: float = 0
    """Those that run compiled. Each costs the guard's time."""
    decoded: float = 0
    """The elements of the latents that go to the VAE."""

    @property
    def is_known(self) -> bool:
        return self.module_seconds > 0  # and not NaN


class _End(BaseException):
    """Not an Exception, which the pipeline might catch."""


@dataclass
class DryRun:
    model: Any
    work: Work = field(default_factory=Work)
    reasons: list[str] = field(default_factory=list)
    """Why calls would run eager."""
    unknown: str | None = None
    """Why it did not get to the end."""

    def __post_init__(self) -> None:
        self._forecaster = Forecaster(_device_of(self.model))
        self._unreached: dict[nn.Module, Guard] = {}
        self._calls: dict[type, Call] = {}
        self._is_denoised = False

    @without_collections()  # or its short-lived copies would grow old, and set off a full one
    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> DryRun:
        twin = self._module(self.model) if isinstance(self.model, nn.Module) else self._pipeline()
        if not self._unreached:
            return self
        try:
            with torch.no_grad(), MetaMode():
                twin(*args, **{key: each for key, each in kwargs.items() if key not in _WITH_EFFECTS})
        except _End:
            pass
        except UnknownError as error:
            self.unknown = str(error)
        except Exception as error:  # noqa: BLE001  The pipeline's code may raise anything.
            if not self._is_denoised:  # after that it only makes pictures, which needs values
                self.unknown = f"a dry run of it raises {summary(error).rstrip('.')}"
        self._try_the_unreached()
        return self

    def _try_the_unreached(self) -> None:
        """Such as the blocks of a second expert, which takes over at a later step."""
        for module, guard in self._unreached.items():
            if (call := self._calls.get(type(module))) and not self.unknown:
                with torch.no_grad():
                    self._note(guard, self._forecaster.forecast(guard, call).error)

    def _pipeline(self) -> Any:
        twin = _copied(self.model)
        object.__setattr__(twin, "__class__", _on_the_cpu(self.model.__class__))
        for name, part in self.model.components.items():
            if isinstance(part, nn.Module):
                is_skipped = _is_a_text_encoder(part) and not any(map(guard_of, part.modules()))
                vars(twin)[name] = self._text_encoder(part) if is_skipped else self._module(part)
            elif hasattr(part, "set_timesteps"):
                vars(twin)[name] = _copied(part)
        if hasattr(vae := vars(twin).get("vae"), "decode"):
            decoder = getattr(self.model.vae, "decoder", nn.Identity())
            decode = getattr(vae, "decode", None) if any(map(guard_of, decoder.modules())) else None
            vars(vae)["decode"] = partial(self._decode, decode)
        schedule = plan.expected if (plan := plan_of(self.model)) else Schedule()
        vars(twin).update(
            progress_bar=partial(_Steps, self, twin, schedule), maybe_free_model_hooks=lambda: None
        )
        return twin

    def _module(self, module: nn.Module) -> nn.Module:
        twin = _copied(module)
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            vars(twin)[name] = OrderedDict()
        for tensors in (twin._parameters, twin._buffers):
            tensors.update({name: meta(each) for name, each in tensors.items() if each is not None})  # type: ignore[misc]
        if guard := guard_of(module):
            self._unreached[module] = guard
            # Its layers can be read, but code that walks the model does not get to change them.
            vars(twin).update(twin._modules, _modules={}, forward=self._forward(guard))
            twin._parameters.setdefault("_like", _first_weight(module))
        else:
            twin._modules.update(
                {name: self._module(each) for name, each in module._modules.items() if each is not None}
            )
        return twin

    def _text_encoder(self, encoder: Any) -> nn.Module:
        twin: nn.Module = _copied(encoder)
        like = _first_weight(encoder)
        vars(twin).update(twin._modules, _modules={}, _parameters={"_like": like})
        vars(twin).update(_forward_hooks={}, _forward_pre_hooks={}, forward=partial(_Encoded, encoder, like))
        return twin

    def _forward(self, guard: Guard) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            with _pop_mode_temporarily():
                return self._call(guard, Call.bind(signature, args, kwargs))

        forward.__signature__ = signature = guard.signature  # type: ignore[attr-defined]
        return forward

    def _call(self, guard: Guard, call: Call) -> Any:
        self._unreached.pop(guard.module, None)
        self._calls.setdefault(type(guard.module), call)
        error, outcome, seconds = self._forecaster.forecast(guard, call)
        self._note(guard, error)
        if outcome is None:
            raise UnknownError("its eager time has not been measured")
        self.work = Work(*map(add, self.work, Work(seconds, calls=not error)))
        if type(outcome) is not Stateful:
            return outcome
        call.state().assign(outcome.assignments)
        return outcome.result

    def _note(self, guard: Guard, error: Exception | None) -> None:
        if (
            error
            and (reason := f"{type(guard.module).__name__} cannot run compiled: {error}") not in self.reasons
        ):
            self.reasons.append(reason)

    def _decode(self, decode: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> None:
        self._is_denoised, (latents, *_) = False, (*args, *kwargs.values())
        if decode:
            decode(*args, **kwargs)
        self.work = self.work._replace(decoded=latents.numel())
        raise _End

    def repeat(self, before: Work, times: float) -> None:
        """Counts what has been done since `before` that many times."""
        self.work = Work(*(old + (new - old) * times for old, new in zip(before, self.work, strict=True)))
        self._is_denoised = True


class _Steps:
    """In place of a pipeline's progress bar, which is told how many steps there are."""

    def __init__(
        self, run: DryRun, pipe: Any, schedule: Schedule, iterable: Any = None, total: int | None = None
    ) -> None:
        self._run, self._pipe, self._iterable = run, pipe, iterable
        steps = len(iterable) if total is None else total
        self._total = sum(not schedule.is_cached(step, steps) for step in range(steps))
        self._before, self._done = run.work, 0

    def __iter__(self) -> Iterator[Any]:
        yield from self._iterable[:1]
        self._run.repeat(self._before, self._total)

    def __enter__(self) -> _Steps:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self._run.repeat(self._before, self._total / max(self._done, 1))

    def update(self) -> None:
        self._done += 1
        self._pipe._interrupt = True


class _Encoded:
    """What a text encoder of transformers returns. Running one on meta tensors would take a second."""

    def __init__(self, encoder: Any, like: Tensor, input_ids: Tensor, *_: Any, **__: Any) -> None:
        config = encoder.config.get_text_config()
        self.last_hidden_state = like.new_empty(*input_ids.shape, config.hidden_size)
        self.hidden_states = (self.last_hidden_state,) * (config.num_hidden_layers + 1)
        self.pooler_output = like.new_empty(len(input_ids), config.hidden_size)
        self._first = self.last_hidden_state
        if hasattr(encoder, "text_projection"):
            self._first = self.text_embeds = like.new_empty(len(input_ids), config.projection_dim)

    def __getitem__(self, index: int) -> Any:
        return {0: self._first, -1: self.hidden_states}[index]


def _is_a_text_encoder(module: nn.Module) -> bool:
    is_transformers = hasattr(getattr(module, "config", None), "get_text_config")
    return is_transformers and getattr(module, "main_input_name", None) == "input_ids"


def _copied(value: T) -> T:
    """With containers of its own, and without what hooks and guards have set."""
    twin = object.__new__(type(value))
    vars(twin).update(
        (name, each.copy() if type(each) in (dict, list, set) else each)
        for name, each in vars(value).items()
        if name not in _HOOKS
    )
    return twin


def _first_weight(module: nn.Module) -> Any:
    """For `dtype` and `device`, which a library's model takes from its parameters."""
    return next(map(meta, module.parameters()), None)


def _device_of(model: Any) -> str:
    """An offloaded pipeline keeps its weights on the CPU. Asking it where they run takes milliseconds."""
    parts = components(model).values()
    found = {weight.device.type for part in parts for weight in islice(part.parameters(), 1)}
    # Any request leaves an empty registry of hooks on its denoiser.
    hooks = (
        vars(part).get("_hf_hook") or getattr(vars(part).get("_diffusers_hook"), "hooks", ())
        for part in parts
    )
    is_offloaded = any(hooks)
    if (is_offloaded or len(found) > 1) and (device := getattr(model, "_execution_device", None)):
        return str(device.type)
    return max(found, default="cpu")


@cache
def _on_the_cpu(pipeline: type) -> type:
    """A pipeline would walk all its modules each time that it needs its device."""
    return type(
        pipeline.__name__, (pipeline,), dict.fromkeys(("device", "_execution_device"), torch.device("cpu"))
    )
