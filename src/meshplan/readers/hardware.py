"""A chip by its name, or from a user's own file."""

import os
from pathlib import Path
from typing import Any

from meshplan.catalog.hardware import check_units, hardware_named, hardware_names, with_figures
from meshplan.errors import InputError, shown
from meshplan.readers.documents import check_version, read_document
from meshplan.readers.text import DOCUMENT_SUFFIXES, naming
from meshplan.spec.hardware import Hardware


def load_hardware(name_or_path: str | Path, *, base: Path | None = None) -> str | Hardware:
    """The catalogue's name for a chip, or the chip in a file. A relative path starts at `base`."""
    text = str(name_or_path)
    if isinstance(name_or_path, Path) or text.strip().lower() not in hardware_names():
        path = (base or Path()) / os.path.expanduser(text)
        if os.path.isfile(path) or path.suffix.lower() in DOCUMENT_SUFFIXES or os.sep in text:
            data = read_document(path)
            with naming(str(path)):
                return hardware_from(data, name=path.stem)
    return hardware_named(text).name


def hardware_from(data: Any, *, name: str = "custom", at: str = "") -> Hardware:
    """All of a chip's figures, or a `base` from the catalogue and the figures that differ from it."""
    if not isinstance(data, dict):
        return Hardware.parse(data, at=at)
    check_version(data, "hardware file")
    figures = {"name": name} | {key: value for key, value in data.items() if key not in ("version", "base")}
    check_units(figures, at)
    if "base" not in data:
        return Hardware.parse(figures, at=at)
    if not isinstance(data["base"], str):
        raise InputError(f"base is {shown(data['base'])}, but it should name a chip, such as h100.")
    chip = with_figures(hardware_named(data["base"]), figures, at=at)
    sources = {key: source for key, source in chip.sources.items() if key != "name"}
    return chip.model_copy(update={"sources": sources})
