"""A model's config: one TOML file, read and validated."""

from .files import parse_config, read_config, shipped
from .schema import Adm, Arguments, Axis, Component, Config, Gate, Guided, Video, suggestion, validated

__all__ = [
    "Adm",
    "Arguments",
    "Axis",
    "Component",
    "Config",
    "Gate",
    "Guided",
    "Video",
    "parse_config",
    "read_config",
    "shipped",
    "suggestion",
    "validated",
]
