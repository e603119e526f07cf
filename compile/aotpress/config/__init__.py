"""A model's config: one TOML file, read and validated."""

from .files import model_files, name_for, parse_config, read_config, shipped
from .portable import local_dependencies, portable_files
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
    "local_dependencies",
    "model_files",
    "name_for",
    "parse_config",
    "portable_files",
    "read_config",
    "shipped",
    "suggestion",
    "validated",
]
