"""The commands that put something to work on the Hub."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import jobs
from ..building.workflow import require_model_repo
from ..environment import split_list
from ..errors import ConfigError
from ..events import Event, Log
from ..store import open_store
from ..store.folder import FolderStore
from .deploy import deploy
from .options import (
    AsJson,
    Force,
    MaxAutotune,
    Names,
    Private,
    RandomWeights,
    StockFormatFlag,
    To,
    read_configs,
)
from .output import print_rows, result_row, say, show


def build_on_jobs(
    names: Names = None,
    to: To = None,
    torch: Annotated[
        list[str] | None, typer.Option(metavar="V,V", help="Default: the installed version.")
    ] = None,
    flavor: Annotated[
        list[str] | None, typer.Option(metavar="F,F", help=f"Default: {jobs.DEFAULT_FLAVOR}, as on ZeroGPU.")
    ] = None,
    namespace: Annotated[str | None, typer.Option(help="Whose Jobs they are. Default: yours.")] = None,
    parallel: Annotated[int, typer.Option(min=1, help="How many run at once.")] = 4,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and its greatest cost.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Follow the Jobs that run for DEST.")] = False,
    force: Force = False,
    max_autotune: MaxAutotune = False,
    random_weights: RandomWeights = False,
    stock: StockFormatFlag = False,
    private: Private = False,
    as_json: AsJson = False,
) -> None:
    """Build configs x torch versions x flavors on Hugging Face Jobs, skipping what is published."""
    if bool(names) == follow:
        raise ConfigError("Name the configs to build, or pass --follow. `aotpress list` shows them.")
    store = open_store(to, private=private)
    torches, flavors = (split_list(" ".join(each or ())) for each in (torch, flavor))
    planned = jobs.plan(read_configs(names or (), random_weights), torches, flavors, max_autotune, stock)
    if stock and not isinstance(store, FolderStore):
        require_model_repo(store)
    if dry_run:
        columns = ("name", "torch", "flavor", "timeout_minutes", "greatest_cost")
        print_rows(list(map(_row, planned)), columns, as_json)
        (say if as_json else print)(jobs.greatest_cost(planned))
        return

    jobs.require_repo(store)
    found = jobs.active(store, namespace) if follow else []
    if follow:
        say(f"{len(found)} Job(s) are running for {store}.")
    else:
        planned = jobs.with_prices(planned, prices := jobs.current_prices())
        say(" ".join([jobs.greatest_cost(planned), *[jobs.NO_PRICE_LIST] * (prices is None)]))
    rows = {job.label: _row(job) for job in planned} | {
        jobs.package_of(each): _found_row(jobs.package_of(each), each.flavor) for each in found
    }
    wanted = dict.fromkeys(rows) | {job.label: job for job in planned}

    def listen(event: Event) -> None:
        if event.kind in ("status", "location"):
            rows[event.name][event.kind] = event.text
        show(event)

    limits = {job.label: job.greatest_cost for job in planned}
    batch = jobs.Batch(
        wanted, store, listen, limits=limits, force=force, parallel=parallel, namespace=namespace
    )
    batch.may_submit.set()
    try:
        with _cancelling_on_signals(batch):
            for outcome in batch.outcomes(found):
                known = rows[outcome.name]
                known |= result_row(outcome) | {"name": known["name"], "cost": outcome.dollars}
    finally:
        for row in rows.values() if batch.cancelled.is_set() else ():
            row["status"] = "cancelled" if row["status"] in ("planned", "waiting") else row["status"]
        print_rows(
            [*rows.values()], ("name", "torch", "flavor", "status", "cost", "location", "error"), as_json
        )
    raise typer.Exit(130 if batch.cancelled.is_set() else any(row.get("error") for row in rows.values()))


@contextmanager
def _cancelling_on_signals(batch: jobs.Batch) -> Iterator[None]:
    """The first one cancels the Jobs, and waits until they have stopped. The second ends the wait."""

    def cancel(*_: object) -> None:
        if batch.cancelled.is_set():
            raise KeyboardInterrupt
        batch.cancelled.set()
        os.write(
            2, b"Cancelling. Ctrl-C stops waiting, and `aotpress jobs --follow` finds what still runs.\n"
        )

    before = {each: signal.signal(each, cancel) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def deploy_space(
    space: Annotated[str, typer.Argument(metavar="OWNER/SPACE")],
    to: To = None,
    hardware: Annotated[str, typer.Option(help="zero-a10g is the Hub's name for ZeroGPU.")] = "zero-a10g",
    configs: Annotated[str | None, typer.Option(metavar="A,B", help="What the page preselects.")] = None,
    maintainers: Annotated[str | None, typer.Option(metavar="A,B", help="Who else may build.")] = None,
    private: Private = False,
) -> None:
    """Create or update the Space from this checkout. It gets your token as its secret."""
    variables = {"AOTPRESS_CONFIGS": configs, "AOTPRESS_MAINTAINERS": maintainers}
    given = {name: value for name, value in variables.items() if value is not None}
    print(deploy(Path.cwd(), space, open_store(to, private=private), hardware, given, Log("deploy", show)))


def _row(job: jobs.Job) -> dict[str, Any]:
    return {
        "name": job.config.name,
        "status": "planned",
        "torch": job.torch,
        "flavor": job.flavor,
        "variant": job.environment.variant,
        "image": job.image,
        "timeout_minutes": job.minutes,
        "greatest_cost": job.greatest_cost,
    }


def _found_row(label: str, flavor: object) -> dict[str, Any]:
    name, _, variant = label.partition("/")
    return {"name": name, "status": "unknown", "flavor": flavor, "variant": variant}
