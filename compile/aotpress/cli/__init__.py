"""The command line."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import selftest
from ..building import workflow
from ..building.checks import doctor
from ..building.state import state_of
from ..building.workers import claims, register_gpu_functions, run_in_worker
from ..config import name_for, parse_config, shipped, suggestion
from ..environment import expected, split_list
from ..errors import ConfigError, Error, needing_extra
from ..events import Log
from ..store import open_store
from . import hub
from .find import find_packages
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

app = typer.Typer(
    help="Compile models ahead of time, verify them against eager, and publish the packages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command("list")
def list_configs(names: Names = None, to: To = None, as_json: AsJson = False) -> None:
    """Show each config's state for this torch version and hardware."""
    configs = read_configs(names or shipped())
    claims.recall(listing := open_store(to).listing())
    environment, rows = expected(), []
    for config in configs:
        found = state_of(config.build_key(), listing, environment)
        rows.append(
            {
                "name": found.name,
                "status": found.status,
                "variant": environment.variant,
                "model": config.model,
                "reason": found.reason,
                "faster_build": found.faster_build(config.passes),
            }
        )
    print_rows(rows, ("name", "status", "model", "reason", "faster_build"), as_json)


@app.command()
def build(
    names: Names = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Build every shipped config but the tuned ones.")
    ] = False,
    to: To = None,
    force: Force = False,
    max_autotune: MaxAutotune = False,
    random_weights: RandomWeights = False,
    stock: StockFormatFlag = False,
    private: Private = False,
    as_json: AsJson = False,
) -> None:
    """Compile, verify and publish the configs that are not published yet."""
    if bool(names) == everything:
        raise ConfigError("Name the configs to build, or pass --all. `aotpress list` shows them.")
    configs = read_configs(names or shipped(), random_weights)
    configs = [each for each in configs if names or not each.tuning.enabled]  # a search is asked for by name
    register_gpu_functions()
    with redirect_stdout(sys.stderr):  # libraries print
        results = list(
            workflow.run(
                configs,
                open_store(to, private=private),
                show,
                force=force,
                max_autotune=max_autotune,
                stock=stock,
                executor=run_in_worker,
            )
        )
    rows = list(map(result_row, results))
    print_rows(
        rows, ("name", "status", "maxdiff", "speedup", "request_speedup", "coverage", "location"), as_json
    )
    raise typer.Exit(any(result.error for result in results))


@app.command()
def init(
    model: Annotated[str, typer.Argument(metavar="OWNER/MODEL", help="A diffusers pipeline on the Hub.")],
    prompt: Annotated[str, typer.Option(help="For the samples.")] = "",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a config for a model into this folder, with examples of several sizes."""
    from ..sources.starter import starter_config  # takes seconds

    text = starter_config(model, prompt, Log("init", show))
    file = Path(f"{name_for(str(parse_config(text, 'init').model))}.toml")
    try:
        with file.open("w" if force else "x", encoding="utf-8") as output:
            output.write(text)
    except FileExistsError:
        raise ConfigError(f"{file} exists. Move it, or pass --force to replace it.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {error.strerror}. Run this in another folder.") from None
    print(file)
    say(f"Read it, and then run: aotpress build {file}")


@app.command()
def quantize(
    name: Annotated[str, typer.Argument(metavar="NAME|FILE.toml", show_default=False)],
    to: Annotated[str, typer.Option(metavar="DEST", help="A new folder or model repo.", show_default=False)],
    public: Annotated[
        bool, typer.Option("--public", help="Only where the model's licence allows it.")
    ] = False,
    random_weights: RandomWeights = False,
) -> None:
    """Write the config's pipeline with its weights quantised, for `aotpress.from_quantized`."""
    (config,) = read_configs([name], random_weights)
    from ..building.checkpoint import write_checkpoint  # takes seconds

    with redirect_stdout(sys.stderr):
        location = write_checkpoint(config, to, public, Log(config.name, show))
    print(location)


@app.command("bench")
def bench_configs(
    names: Names = None,
    to: To = None,
    contenders: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="By default eager, torch.compile, spaces and aotpress. There is spaces-popular too, "
            "fallback, and each of them in a precision, like aotpress-fp8. Only aotpress has -tuned.",
        ),
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the builds here, and use them again.")
    ] = None,
    lora: Annotated[
        int | None, typer.Option(metavar="RANK", min=1, help="Give the model an unfused LoRA of this rank.")
    ] = None,
    request: Annotated[
        bool, typer.Option("--request", help="Also time a whole call of the pipeline, by part.")
    ] = False,
    zerogpu: Annotated[
        bool,
        typer.Option("--zerogpu", help="Time a Space instead: its start, and cold, warm and LoRA requests."),
    ] = False,
    steps: Annotated[int | None, typer.Option(metavar="N", min=1, help="Of a request. By default 4.")] = None,
    random_weights: RandomWeights = False,
    as_json: AsJson = False,
) -> None:
    """Time one denoising step against eager and the peers. Uses the package in DEST, or builds one."""
    if not names:
        raise ConfigError("Name the configs to time. `aotpress list` shows them.")
    configs = read_configs(names, random_weights)
    from ..bench import DEFAULT, NAMES, ON_ZEROGPU, bench, bench_on_zerogpu

    steps = steps or (4 if request or zerogpu else None)
    run: Any = bench_on_zerogpu if zerogpu else bench
    chosen = split_list(contenders) or (ON_ZEROGPU if zerogpu else DEFAULT)
    for name in chosen:
        if name not in NAMES:
            raise ConfigError(f"There is no contender named {name!r}. {suggestion(name, NAMES)}")
    rows: list[dict[str, Any]] = []
    for config in configs:
        log = Log(config.name, show)
        try:
            with redirect_stdout(sys.stderr):
                rows += map(asdict, run(config, chosen, to, keep and keep.absolute(), log, lora, steps))
        except Exception as error:  # noqa: BLE001  One config's failure must not stop the others.
            rows.append({"name": config.name, "status": "failed", "error": log.failure(error)})
    print_rows(
        rows, [key for key in dict.fromkeys(key for row in rows for key in row) if key != "hardware"], as_json
    )
    raise typer.Exit(
        any(row["error"] and row.get("contender", "aotpress").startswith("aotpress") for row in rows)
    )


@app.command("doctor")
def check_setup(
    to: To = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also compile and run on the GPU, commit a report, and print it.")
    ] = False,
) -> None:
    """Check the compiler, CUDA, the disk and write access, and say how to fix what is missing."""
    if gpu:
        register_gpu_functions()
        with redirect_stdout(sys.stderr):
            outcome = selftest.self_test(open_store(to), Log(selftest.NAME, show))
        print(outcome.report, end="")
        raise typer.Exit(bool(outcome.error))
    findings = [*doctor.check_machine(expected()), doctor.check_store(open_store(to))]
    rows = [{**asdict(finding), "state": "problem" if finding.cure else "ok"} for finding in findings]
    print_rows(rows, ("topic", "state", "detail", "cure"), as_json=False)
    raise typer.Exit(any(finding.cure for finding in findings))


@app.command()
def ui(to: To = None) -> None:
    """Start the web page."""
    with needing_extra("app"):
        from ..ui import create_page, launch

    launch(create_page(to))


app.command("find")(find_packages)
app.command("jobs")(hub.build_on_jobs)
app.command("deploy")(hub.deploy_space)


def main() -> None:
    try:
        app()
    except Error as error:
        say(f"error: {error}", "error")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
