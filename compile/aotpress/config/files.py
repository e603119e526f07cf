"""Finding and reading config files, as people save them."""

from __future__ import annotations

import codecs
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import ConfigError, SetupError
from ..format import versions
from ..format.manifest import MAX_BYTES
from ..format.record import NAME_PATTERN
from ..hub.links import parse_repo
from ..precision.presets import split_name
from .schema import Config, found_path, merged, suggestion, validated

if sys.version_info < (3, 11):
    raise SetupError("Building needs Python 3.11 or newer. Python 3.10 can only load packages.")

import tomllib

from .precisions import at_precision, offered

_MAX_DEPTH = 32
"""How deeply tables and arrays may nest, and how many configs may extend each other."""
_STRING_OR_COMMENT = re.compile(
    r""""{3}(?:[^\\]|\\.)*?(?:"{3,5}|\Z)|'{3}.*?(?:'{3,5}|\Z)|"(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)
_SEPARATOR = re.compile(r"[=,\n]")


def model_files() -> dict[str, Path]:
    """The configs that come with aotpress: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "models" if (package / "models").is_dir() else package.parents[1] / "models"
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def shipped() -> list[str]:
    """Their names, each followed by those of its listed precisions."""
    names = []
    for name, path in model_files().items():
        names.append(name)
        with suppress(ConfigError):  # reading it will say what is wrong
            names += (f"{name}-{each}" for each in offered(read_config(path)))
    return list(dict.fromkeys(names))


def read_config(reference: str | Path) -> Config:
    """`reference` is a shipped config's name or a TOML file's path. Either name may end in a precision."""
    path, precision = _locate(reference, Path())
    return _config(_read(path), path, precision)


def parse_config(text: str, name: str | None = None, precision: str | None = None) -> Config:
    """A config that has no file, and so can extend shipped ones only. Without `name`, it names itself."""
    if len(text) > MAX_BYTES:
        raise ConfigError("The text is larger than 1 MB, so it is not a config.")
    text = _with_plain_line_ends(text).removeprefix("\ufeff")
    table = _parsed(text, "The text")
    if "extends" in table and not _shipped_file(parent := str(table["extends"])):
        raise ConfigError(f"`extends` takes a shipped config here. {suggestion(parent, shipped())}")
    if "setup" in (resolved := _resolved(text, Path("The text"), ())):
        raise ConfigError(
            "`setup` runs code, so it is not taken from a page or a store. Put the config and its files in "
            "the Space's `models` folder, or build it from the command line."
        )
    if not (name := name or str(table.get("name") or "")):
        model = validated(resolved | {"name": "unnamed"}, "The text").model if "model" in table else None
        if not (repo := parse_repo(str(model))):
            raise ConfigError("The config names no model of its own to be named after. Give it a name.")
        name = name_for(repo.id)
    if not re.fullmatch(NAME_PATTERN, name):
        raise ConfigError("The config needs a name of at most 96 letters, digits, `.`, `_` and `-`.")
    return _config(text, Path(f"{name}.toml"), precision)


def name_for(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower().lstrip("._-")


def _config(text: str, path: Path, precision: str | None) -> Config:
    if not re.fullmatch(NAME_PATTERN, path.stem):
        raise ConfigError(
            f"{path.name}: a package takes its file's name. Use at most 96 letters, digits, `.`, `_` and `-`."
        )
    table = _resolved(text, path, ())
    if table.setdefault("name", path.stem) != path.stem:
        raise ConfigError(f"{path.name}: a package takes its file's name. Rename the file, and drop `name`.")
    if precision:
        table = at_precision(table, precision, path.name) | {"name": f"{path.stem}-{precision}"}
    config = validated(table, path.name)
    if not config.examples:
        raise ConfigError(
            f"{path.name} has no example. Add an [[examples]] table with the pipeline's arguments."
        )
    if not (config.model or config.setup) and not (config.random and (config.pipeline or config.guided)):
        raise ConfigError(f'{path.name} names no model. Add `model = "owner/name"`.')
    return config.read_from(text, path.absolute())


def _locate(reference: str | Path, folder: Path) -> tuple[Path, str | None]:
    """A file, and the precision to lay over it. A file that has the whole name comes first."""
    if isinstance(reference, Path) or reference.lower().endswith(".toml"):
        return _with_precision(found_path(reference, folder))
    if not (found := _shipped_file(reference)):
        raise ConfigError(f"There is no config named {reference!r}. {suggestion(reference, model_files())}")
    return found


def _with_precision(path: Path) -> tuple[Path, str | None]:
    model, precision = split_name(path.stem)
    if precision and not os.path.lexists(path) and os.path.lexists(path.with_stem(model)):
        return path.with_stem(model), precision
    return path, None


def _shipped_file(name: str) -> tuple[Path, str | None] | None:
    files = model_files()
    model, precision = (name, None) if name in files else split_name(name)
    return (files[model], precision) if model in files else None


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than 1 MB, so it is not a config.")
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>` writes this
        return _with_plain_line_ends(content.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _with_plain_line_ends(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text)


def _parsed(text: str, label: str) -> dict[str, Any]:
    try:
        if any(each.count(".") > _MAX_DEPTH for each in _SEPARATOR.split(_STRING_OR_COMMENT.sub("", text))):
            raise RecursionError  # the parser takes quadratic time for the parts of a key
        table = tomllib.loads(text)
        _require_shallow(table, _MAX_DEPTH)
        return table
    except RecursionError:
        raise ConfigError(f"{label} is nested too deeply to be a config.") from None
    except ValueError as error:
        curly = re.search("=\\s*[\u2018\u201c]", text)
        cure = " Replace its curly quotes with straight ones." if curly else ""
        if text.lstrip().startswith("```"):
            cure = " Remove the ``` lines around it."
        elif re.search(r"=\s*(True|False)\b", _STRING_OR_COMMENT.sub("", text)):
            cure = " Write true and false in small letters."
        elif not curly and "\u00a0" in text:
            cure = " Replace its non-breaking spaces with plain ones."
        raise ConfigError(f"{label} is not valid TOML: {error}.{cure}") from None


def _require_shallow(value: Any, depth: int) -> None:
    """A dotted key nests tables without the parser noticing."""
    if not depth:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _require_shallow(item, depth - 1)


def _resolved(text: str, path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """The file's table, laid over that of the config it extends."""
    try:  # each file by itself, since one may extend another of an older format
        table = versions.CONFIG.upgraded(_parsed(text, path.name))
    except versions.FutureFormatError as error:
        raise ConfigError(f"{path.name} {error}") from None
    except versions.UnknownFormatError as error:
        raise ConfigError(f"{path.name}: {error}.") from None
    del table["format"]
    precision = table.pop("precision", None)
    if "extends" in table:
        table = merged(_inherited(table, path, children), table)
    return table if precision is None else at_precision(table, precision, path.name)


def _inherited(table: dict[str, Any], path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    file, precision = _locate(str(table.pop("extends")), path.parent)
    if (parent := Path(os.path.realpath(file))) in children or len(children) > _MAX_DEPTH:
        raise ConfigError(f"{path.name} extends itself. Remove one `extends`.")
    base = _resolved(_read(parent), parent, (*children, parent))
    base = at_precision(base, precision, parent.name) if precision else base
    base.pop("name", None)
    if isinstance(base.get("setup"), str):  # it is relative to the file that names it
        base["setup"] = str(found_path(base["setup"].strip(), parent.parent))
    if "model" in table:  # a revision belongs to the model beside it
        base.pop("revision", None)
    changes_weights = table.keys() & {"model", "components", "dtype", "guided", "setup"}
    if changes_weights and isinstance(base.get("gpu"), dict):
        base["gpu"].pop("weights_gb", None)
    return base
