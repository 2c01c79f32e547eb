"""Which chip a log or trace means by a device name such as "NVIDIA H100 80GB HBM3"."""

import re

from meshplan.catalog.hardware import hardware_named, hardware_names
from meshplan.errors import InputError


def _words(name: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", name.lower()))


def chip_named_in(device: str | None) -> str | None:
    """The catalogue's name for a driver's, where there is no doubt."""
    try:
        return hardware_named(device).name if device else None
    except InputError:
        return None


def check_device(device: str | None, hardware: str) -> None:
    """Refuse what was measured on another chip. A user's own hardware may go by any name."""
    named = chip_named_in(device)
    if named in (None, hardware, f"g{hardware}"):  # a GH200 holds an H200, and a GB200 a B200
        return
    # Memory sizes are left out: they have the same links, and a job may set its own.
    kind = {word for word in _words(hardware) if not word.endswith("gb")}
    if hardware in hardware_names() and not kind <= _words(device or ""):
        raise InputError(
            f"it was measured on {named}, not on {hardware}. Correct the hardware, or give another file."
        )
