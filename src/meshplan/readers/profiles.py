"""The profiles that `meshplan calibrate` writes."""

from pathlib import Path
from typing import Any

from meshplan.catalog.hardware import hardware_names
from meshplan.errors import InputError
from meshplan.readers.documents import MAX_BYTES, check_version, parse_document
from meshplan.readers.jobs import job_from
from meshplan.readers.text import name_of, naming, read_text
from meshplan.spec.profile import MAX_RUNS, Profile


def read_profile(path: Path) -> Profile:
    return parse_profile(read_text(path, limit=MAX_BYTES["JSON"]), name_of(path))


def parse_profile(text: str, name: str) -> Profile:
    data = parse_document(text, name)
    with naming(name):
        check_version(data, "profile")
        if not isinstance(data, dict) or not data.keys() & (Profile.model_fields.keys() - {"version"}):
            raise InputError("this is not a profile. Make one with `meshplan calibrate`.")
        return Profile.parse(data | _resolved(data))


def _resolved(data: dict[str, Any]) -> dict[str, Any]:
    """In a profile written by hand, names mean what they do in a job."""
    parts: dict[str, Any] = {}
    if isinstance(chip := data.get("hardware"), str) and chip.strip().lower() in hardware_names():
        parts["hardware"] = chip.strip().lower()
    if isinstance(runs := data.get("runs"), list) and len(runs) <= MAX_RUNS:
        parts["runs"] = []
        for place, run in enumerate(runs, 1):
            with naming(f"run {place}"):
                parts["runs"].append(job_from(run, files=False))
    return parts
