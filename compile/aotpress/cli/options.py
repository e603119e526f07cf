"""What several commands take."""

from collections.abc import Iterable
from typing import Annotated

import typer

from ..config import Config, read_config
from ..errors import ConfigError

Names = Annotated[list[str] | None, typer.Argument(metavar="NAME|FILE.toml...", show_default=False)]
To = Annotated[
    str | None,
    typer.Option(
        metavar="DEST", help="A folder or a dataset repo. Default: $AOTI_DATASET_REPO, else ./packages."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON array.")]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Use the full-size model without its checkpoint.")
]
StockFormatFlag = Annotated[
    bool, typer.Option("--stock", help="Publish for the loaders of `spaces` too. Needs a model repo.")
]
Private = Annotated[bool, typer.Option("--private", help="Create the repo private, and refuse a public one.")]
Force = Annotated[bool, typer.Option("--force", help="Rebuild what is already published.")]
MaxAutotune = Annotated[bool, typer.Option("--max-autotune", help="Let Inductor search for kernels.")]


def read_configs(names: Iterable[str], random_weights: bool = False) -> list[Config]:
    configs = [read_config(name) for name in dict.fromkeys(names)]
    for config in configs:
        if any(other.name == config.name and other.text != config.text for other in configs):
            raise ConfigError(
                f"Two configs are named {config.name}, and would share one package. Rename a file."
            )
    return [config.randomised() for config in configs] if random_weights else configs
