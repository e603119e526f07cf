"""The errors that aotpress raises on purpose. Each message names the cause and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

_OUT_OF_MEMORY = (
    "MemoryError",
    "out of memory",
    "_ALLOC_FAILED",  # cuBLAS
    "_ALLOCATION_FAILED",  # cuDNN
    "can't allocate memory",
    "NVML_SUCCESS == r INTERNAL ASSERT",  # on a slice of a GPU, torch fails while it words its own message
)


class Error(Exception):
    """Base class of all of them. A `cure` is given apart where callers word new errors around the cause."""

    def __init__(self, cause: str = "", cure: str | None = None) -> None:
        super().__init__(f"{cause}. {cure}" if cure else cause)
        self.cause = cause
        self.cure = cure


class ConfigError(Error):
    """A config, or an argument that stands in for one, is not valid."""


class StoreError(Error):
    """A folder or Hub repo cannot be read or written."""


class UnreachableError(StoreError):
    """The store did not answer, or said to come back later."""


class DamagedError(StoreError):
    """A package's file is not what was published. A rebuild may replace it."""


class NewerFormatError(StoreError):
    """A later aotpress wrote this package. A rebuild must not replace it."""


class BuildError(Error):
    """A model could not be turned into a package."""


class SetupError(BuildError):
    """This machine lacks something that the build needs."""


class GpuRefusedError(BuildError):
    """ZeroGPU gave no GPU to this request. A later one may get it."""

    quota_left: int = 0
    """In seconds, where ZeroGPU has said that."""


class TooLongError(BuildError):
    """ZeroGPU does not grant this account so much time in one call."""


class TokenExpiredError(GpuRefusedError):
    """The request's ZeroGPU token is too old. Any newer request will do."""


class GateError(BuildError):
    """A compiled graph does not compute what eager computes."""


class RefusedError(Error):
    """The page does not do this for this caller, or not now."""


class LoadError(Error):
    """`load(strict=True)` could not patch the model."""


class LoraError(Error):
    """A LoRA cannot be read, or does not fit the model."""


class GuardError(Error):
    """A call cannot run compiled. It reaches the caller only under `load(strict=True)`."""

    def after(self, beginning: str = "") -> "GuardError":
        """A new error with the same cure, whose cause has this beginning."""
        return GuardError(beginning + self.cause, self.cure)


def summary(error: BaseException) -> str:
    """Our own message in full; for anything else, its class and first line."""
    if isinstance(error, Error):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Ask for a larger GPU, or narrow the ranges in `axes`: their ends are verified."
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = f"{type(error).__name__} {error}"
    return any(sign in said for sign in _OUT_OF_MEMORY) or is_out_of_memory(error.__cause__)


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around imports that the base install, which is the loader alone, cannot make."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"This needs {error.name}. Install aotpress with its extra: aotpress[{extra}]."
        ) from error
