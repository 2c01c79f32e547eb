"""The profiles that `meshplan calibrate` writes."""

from pathlib import Path

from meshplan.errors import InputError
from meshplan.readers.documents import MAX_BYTES, check_version, parse_document
from meshplan.readers.text import name_of, naming, read_text
from meshplan.spec.profile import Profile


def read_profile(path: Path) -> Profile:
    return parse_profile(read_text(path, limit=MAX_BYTES["JSON"]), name_of(path))


def parse_profile(text: str, name: str) -> Profile:
    data = parse_document(text, name)
    with naming(name):
        check_version(data, "profile")
        if not isinstance(data, dict) or not data.keys() & (Profile.model_fields.keys() - {"version"}):
            raise InputError("this is not a profile. Make one with `meshplan calibrate`.")
        return Profile.parse(data)
