"""The configs that maintainers add on the page. They are kept in the store."""

from __future__ import annotations

from ...config import Config, parse_config
from ...config.precisions import offered
from ...errors import ConfigError
from ...events import Log, redact, to_logger
from ...hub import requests
from ...store.base import ADDED
from ..preloader import Preloader
from .cache import StoreCache


class NameInUseError(ConfigError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has been added already. To replace it, give that name.")
        self.name = name


def add(
    cache: StoreCache, preloader: Preloader, model: str, prompt: str, toml: str, name: str, replace: bool
) -> Config:
    if bool(model.strip()) == bool(toml.strip()):
        raise ConfigError("Give either a Hub id, or a config in TOML.")
    if redact(typed := "\n".join((model, prompt, toml))) != typed:
        raise ConfigError("The config holds a token, and configs are published. Remove it.")
    preloader.load()
    from ...building.checks.review import review
    from ...sources.starter import starter_config

    with requests.on_rate_limit(None):  # the caller is waiting for an answer
        log = Log("add", to_logger)
        config = parse_config(toml if toml.strip() else starter_config(model, prompt, log), name.strip())
        if config.name in cache.shipped and config.name not in cache.stored.added:
            raise ConfigError(f"{config.name} is the name of a shipped config. Choose another name.")
        review(config, log)
        for each in offered(config):
            parse_config(config.text, config.name, each)
        path, content = _path(config.name), config.text.encode()
        if replace:
            cache.store.write_file(path, content)
        is_written = replace or (
            config.name not in cache.stored.added and cache.store.add_file(path, content)
        )
    cache.refresh()
    if not is_written:
        raise NameInUseError(config.name)
    return config


def remove(cache: StoreCache, name: str) -> None:
    """Its packages stay."""
    if name in cache.shipped and name not in cache.stored.added:
        raise ConfigError(f"{name} is a shipped config. Remove its file from the Space's `models` folder.")
    listing = cache.stored.listing
    if not (listing and _path(name) in listing.metadata_files):
        raise ConfigError(f"No config named {name!r} has been added.")
    with requests.on_rate_limit(None):
        cache.store.amend({_path(name): None})
    cache.refresh()


def _path(name: str) -> str:
    return f"{ADDED}/{name}.toml"
