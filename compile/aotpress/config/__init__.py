"""A model's config: one TOML file, read and validated."""

from .files import parse_config, read_config, shipped
from .portable import left_behind, portable_files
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
    "left_behind",
    "parse_config",
    "portable_files",
    "read_config",
    "shipped",
    "suggestion",
    "validated",
]
