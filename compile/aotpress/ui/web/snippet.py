"""The lines that load a package. They run as they are, from any folder."""

from __future__ import annotations

import re

from ...config import model_files
from ...format.manifest import Manifest
from ...hub.links import is_folder, requirement_for
from ...precision.presets import split_name
from ..auth import access

_OWN_PARTS = {"setup", "components", "guided"}


def snippet(package: Manifest, address: str) -> str:
    space = access.space()
    return (f"# requirements.txt: {requirement_for(space)}\n" if space else "") + _code(package, address)


def _code(package: Manifest, address: str) -> str:
    load, settings = f"aotpress.load(pipe, {address!r}, name={package.name!r})", package.config
    if {package.name, split_name(package.name)[0]} & model_files().keys() and "examples" in settings:
        random = ", random_weights=True" if package.weights == "random" and package.model else ""
        return (
            f"import aotpress\n\npipe = aotpress.from_config({package.name!r}{random})  # or your own\n{load}"
        )
    cls, dtype = settings.get("pipeline", "DiffusionPipeline"), settings.get("dtype", "bfloat16")
    is_plain = re.fullmatch(r"\w+ \w+", f"{cls} {dtype}") and not _OWN_PARTS & settings.keys()
    if not (package.model and not is_folder(package.model) and is_plain):
        hint = (
            f"# Call this with your own model, made as the config {package.name} makes it.\n"
            f"# Or save that config as a file, and pass aotpress.from_config({package.name + '.toml'!r})."
        )
        return f"import aotpress\n\n\n{hint}\ndef load_package(pipe):\n    return {load}"
    revision = f", revision={settings['revision']!r}" if "revision" in settings else ""
    made = f"diffusers.{cls}.from_pretrained({package.model!r}{revision}, dtype=torch.{dtype})"
    return f"import aotpress, diffusers, torch\n\npipe = {made}.to({package.environment.device!r})\n{load}"
