"""The two samples of a build, and the gate's bounds on them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..compiler.verify.gate import loaded
from ..errors import ConfigError, GateError
from ..events import Log
from ..format.manifest import Samples, VerifiedPackage
from ..format.tuning import Quality
from ..sources.base import SampledWorkload
from ..sources.samples import SEED, Sample


def eager_sample(
    workload: SampledWorkload, log: Log, seed: int = SEED, prompt: str | None = None
) -> Sample | None:
    with log.stage("sample with eager"):
        sample = workload.sample(seed, prompt)
    if sample and sample.is_flat:
        raise GateError(
            "Eager's sample has one colour, so it can verify nothing. Check `dtype` and the first example."
        )
    return sample


def compared_samples(
    workload: SampledWorkload,
    eager: Sample | None,
    package: VerifiedPackage,
    bound: Quality | None,
    folder: Path,
    log: Log,
    is_trained: bool = False,
) -> Samples | None:
    """Makes the AOTI sample, and saves both."""
    with log.stage("sample with AOTI"), loaded(workload.model, package, folder, strict=False) as report:
        compiled = workload.sample()
    may_run_eager = package.failures or package.splits
    if (report.eager_calls and not may_run_eager) or not (report.compiled_calls or package.failures):
        reason = next(iter(report.reasons), "no target was called").rstrip(".")
        raise GateError(
            f"The sample did not run compiled: {reason}. Raise `capture_steps`, so that capture sees it."
        )
    if eager is None or compiled is None:
        if bound:
            raise ConfigError(
                "The model makes no pictures, so `gate.psnr` or `gate.ssim` would bound nothing. Remove it."
            )
        return None
    require_measurable(eager, bound)
    if compiled.is_flat:
        raise GateError("The AOTI sample has one colour, and eager's does not. Nothing was published.")

    with ThreadPoolExecutor() as pool:  # for a video each takes seconds, and the GPU is still held
        eager_file = pool.submit(eager.save, folder / "samples", "eager")
        aoti_file = pool.submit(compiled.save, folder / "samples", "aoti")
        quality = eager.quality(compiled)
    log.info(
        f"samples: {quality}, from {report.compiled_calls} compiled and {report.eager_calls} eager calls"
    )
    if bound:
        _require(quality, bound)
    psnr, has_default_bound = quality.psnr, is_trained and package.label and not bound
    if psnr is not None and has_default_bound and psnr < (floor := eager.flat_psnr):
        raise GateError(
            f"The AOTI sample has {psnr:.1f} dB against eager's, and a picture of one colour would have "
            f"{floor:.1f}. Nothing was published. Quantise fewer layers, or set `gate.psnr` yourself."
        )
    return Samples(eager=eager_file.result(), aoti=aoti_file.result(), psnr=psnr, ssim=quality.ssim)


def require_measurable(sample: Sample, bound: Quality | None) -> None:
    if bound and bound.ssim and not sample.has_ssim:
        raise ConfigError("The sample is too small to have an SSIM. Remove `gate.ssim`.")


def _require(found: Quality, bound: Quality) -> None:
    for key, figure in (("psnr", "{:.1f} dB"), ("ssim", "an SSIM of {:.3f}")):
        value, least = getattr(found, key), getattr(bound, key)
        if value is not None and least and value < least:
            raise GateError(
                f"The AOTI sample has {figure.format(value)} against eager's, and `gate.{key}` asks for "
                f"{least:g}. Nothing was published."
            )
