"""The command line. Logs go to stderr, and results to stdout."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import doctor, workflow
from .config import Config, read_config, shipped, suggestion
from .environment import expected, words
from .errors import ConfigError, Error
from .events import Event, Log, redact
from .store import open_store
from .workers import Runner

app = typer.Typer(
    help="Compile models ahead of time, verify them against eager, and publish the packages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Names = Annotated[list[str] | None, typer.Argument(metavar="NAME|FILE.toml...", show_default=False)]
To = Annotated[
    str | None,
    typer.Option(
        metavar="DEST",
        help="A folder or a dataset repo. Default: $AOTI_DATASET_REPO, else ./packages.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON array.")]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Use the full-size model without its checkpoint.")
]
Stock = Annotated[
    bool, typer.Option("--stock", help="Publish for the loaders of `spaces` too. Needs a model repo.")
]
Private = Annotated[bool, typer.Option("--private", help="Create the repo private, and refuse a public one.")]

_STYLES = {"start": "dim", "warning": "yellow", "error": "bold red", "traceback": "dim"}


@app.command("list")
def list_configs(names: Names = None, to: To = None, as_json: AsJson = False) -> None:
    """Show each config's state for this torch version and hardware."""
    configs = _configs(names or list(shipped()))
    snapshot, environment = open_store(to).snapshot(), expected()
    rows = []
    for config in configs:
        state = workflow.state(config.recipe(), snapshot, environment)
        facts = {"variant": environment.variant, "model": config.model, "reason": state.reason}
        rows.append({"name": state.name, "status": state.status, **facts})
    _print(rows, ("name", "status", "model", "reason"), as_json)


@app.command()
def build(
    names: Names = None,
    everything: Annotated[bool, typer.Option("--all", help="Build every shipped config.")] = False,
    to: To = None,
    force: Annotated[bool, typer.Option("--force", help="Rebuild what is already published.")] = False,
    max_autotune: Annotated[
        bool, typer.Option("--max-autotune", help="Let Inductor search for kernels.")
    ] = False,
    random_weights: RandomWeights = False,
    stock: Stock = False,
    private: Private = False,
    as_json: AsJson = False,
) -> None:
    """Compile, verify and publish the configs that are not published yet."""
    if bool(names) == everything:
        raise ConfigError("Name the configs to build, or pass --all. `aotpress list` shows them.")
    configs = _configs(names or list(shipped()), random_weights)
    with redirect_stdout(sys.stderr):  # libraries print
        results = list(
            workflow.run(
                configs,
                open_store(to, private=private),
                _show,
                force=force,
                max_autotune=max_autotune,
                stock=stock,
                runner=Runner(),
            )
        )
    rows = [
        {
            "name": result.name,
            "status": result.status,
            "error": result.error,
            "location": result.location,
            "maxdiff": result.manifest and result.manifest.maxdiff,
            "speedup": result.manifest and result.manifest.speedup,
        }
        for result in results
    ]
    _print(rows, ("name", "status", "maxdiff", "speedup", "location"), as_json)
    raise typer.Exit(any(result.error for result in results))


@app.command("bench")
def bench_configs(
    names: Names = None,
    to: To = None,
    contenders: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="By default eager, torch.compile, spaces and aotpress. There is spaces-popular too, "
            "and each of them with -fp8.",
        ),
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the builds here, and use them again.")
    ] = None,
    random_weights: RandomWeights = False,
    as_json: AsJson = False,
) -> None:
    """Time one denoising step against eager and the peers. Uses the package in DEST, or builds one."""
    if not names:
        raise ConfigError("Name the configs to time. `aotpress list` shows them.")
    configs = _configs(names, random_weights)
    from .bench import DEFAULT, NAMES, bench

    chosen = words(contenders) or DEFAULT
    for name in chosen:
        if name not in NAMES:
            raise ConfigError(f"There is no contender named {name!r}. {suggestion(name, NAMES)}")
    rows: list[dict[str, Any]] = []
    for config in configs:
        log = Log(config.name, _show)
        try:
            with redirect_stdout(sys.stderr):
                rows += map(asdict, bench(config, chosen, to, keep and keep.absolute(), log))
        except Exception as error:  # noqa: BLE001  One config's failure must not stop the others.
            rows.append({"name": config.name, "status": "failed", "error": log.failure(error)})
    _print(
        rows, [key for key in dict.fromkeys(key for row in rows for key in row) if key != "hardware"], as_json
    )
    raise typer.Exit(
        any(row["error"] and row.get("contender", "aotpress").startswith("aotpress") for row in rows)
    )


@app.command("doctor")
def examine(to: To = None) -> None:
    """Check the compiler, CUDA, the disk and write access, and say how to cure what is missing."""
    findings = [*doctor.examine_machine(expected()), doctor.examine_store(open_store(to))]
    rows = [{**asdict(finding), "state": "problem" if finding.cure else "ok"} for finding in findings]
    _print(rows, ("topic", "state", "detail", "cure"), as_json=False)
    raise typer.Exit(any(finding.cure for finding in findings))


@app.command()
def ui(to: To = None) -> None:
    """Start the web page."""
    from .ui import create_page, launch

    launch(create_page(to))


def main() -> None:
    try:
        app()
    except Error as error:
        Console(stderr=True, soft_wrap=True).print(Text(f"error: {redact(str(error))}", style="bold red"))
        sys.exit(2 if isinstance(error, ConfigError) else 1)


def _configs(names: Iterable[str], random_weights: bool = False) -> list[Config]:
    configs = [read_config(name) for name in dict.fromkeys(names)]
    for config in configs:
        if any(other.name == config.name and other.text != config.text for other in configs):
            raise ConfigError(
                f"Two configs are named {config.name}, and would share one package. Rename a file."
            )
    return [config.randomised() for config in configs] if random_weights else configs


def _show(event: Event) -> None:
    if event.kind not in ("progress", "origin"):
        Console(stderr=True, soft_wrap=True).print(Text(str(event), style=_STYLES.get(event.kind, "")))


def _print(rows: Sequence[dict[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    filled = [column for column in columns if any(row.get(column) is not None for row in rows)]
    table = Table(box=None, pad_edge=False)
    for column in filled:
        table.add_column(column.replace("_", " "), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(row.get(column))) for column in filled))
    Console().print(table)


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
