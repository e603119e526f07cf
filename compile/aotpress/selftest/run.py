"""The self-test's steps outside the GPU call, and its report."""

from __future__ import annotations

import platform
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal

from ..building import workers
from ..building.checks import doctor
from ..building.checks.doctor import Finding
from ..building.checks.estimate import NO_TOKEN_CURE, Account, Estimate
from ..environment import expected, library_versions, on_zerogpu
from ..errors import BuildError, GpuRefusedError, StoreError
from ..events import Log, redact
from ..hub import disk, requests
from ..store import Store
from ..store.base import SELF_TEST
from ..version import __version__

NAME = "self-test"

_TIME = Estimate.stated("large", 80)
"""The most that a request without a token gets."""
_NO_CALL = Finding("GPU call", "It was not made", "Fix the problems above first.")
_LIBRARIES = (
    "torch",
    "triton",
    "diffusers",
    "transformers",
    "huggingface_hub",
    "gradio",
    "spaces",
)


@dataclass(frozen=True)
class SelfTest:
    findings: Sequence[Finding]
    report: str
    """For a bug report. It holds no token."""
    location: str | None = None
    """Where the store has the report."""
    name: str = NAME

    @property
    def error(self) -> str | None:
        topics = [each.topic for each in self.findings if each.cure]
        return f"These checks found a problem: {', '.join(topics)}." if topics else None

    @property
    def status(self) -> Literal["passed", "failed"]:
        return "failed" if self.error else "passed"


def self_test(store: Store, log: Log, account: Account | None = None) -> SelfTest:
    """`account` is that of the request, if the page has started this."""
    with requests.on_rate_limit(log.progress):
        findings = doctor.check_machine(expected())
        can_compile = not any(each.cure for each in findings)
        if budget := disk.budget():
            left = f"{disk.free_for_downloads() / 1e9:.0f} of {budget / 1e9:.0f} GB is left for checkpoints"
            findings.append(Finding("disk budget", left))
        findings += [_zerogpu_token(account)] if account and on_zerogpu() else []
        findings.append(access := doctor.check_store(store))
        try:
            findings += _on_the_gpu(log) if can_compile else [_NO_CALL]
        except GpuRefusedError as refusal:  # the store's report, which may have had a GPU, says more
            findings.append(Finding("GPU call", "It was refused", log.failure(refusal)))
            return SelfTest(findings, _report(findings))

        path, location = f"{SELF_TEST}/report.txt", None
        if not access.cure:
            try:
                with log.stage(f"commit the report to {store}"):
                    store.write_file(path, _report(findings).encode())
                findings.append(Finding("commit", location := f"{store}/{path}"))
            except StoreError as error:
                findings.append(Finding("commit", f"{path} was not written", str(error)))
    return SelfTest(findings, _report(findings), location)


def _zerogpu_token(account: Account) -> Finding:
    if account != "anonymous":
        return Finding("ZeroGPU token", "The request has one")
    return Finding("ZeroGPU token", "The request has none, and so gets 2 minutes a day", NO_TOKEN_CURE)


def _on_the_gpu(log: Log) -> list[Finding]:
    from .checks import run_checks  # before the fork: the worker's imports would cost quota

    try:
        return workers.call(run_checks, _TIME, log)
    except GpuRefusedError:
        raise
    except BuildError as error:
        return [Finding("GPU call", "It failed", log.failure(error))]


def _report(findings: Sequence[Finding]) -> str:
    versions = {
        "Python": sys.version.split()[0],
        "glibc": platform.libc_ver()[1],
        **library_versions(_LIBRARIES),
    }
    when, where = datetime.now(timezone.utc), "ZeroGPU" if on_zerogpu() else platform.system()
    width = max(len(each.topic) for each in findings)
    lines = [
        f"aotpress {__version__} self-test on {where}, {when:%Y-%m-%d %H:%M} UTC",
        textwrap.fill(" ".join(f"{name}={version}" for name, version in versions.items()), 100),
        "",
        *(
            f"PROBLEM  {each.topic:{width}}  {each.detail}. {each.cure}"
            if each.cure
            else f"ok       {each.topic:{width}}  {each.detail}"
            for each in findings
        ),
    ]
    return redact("\n".join(lines)) + "\n"
