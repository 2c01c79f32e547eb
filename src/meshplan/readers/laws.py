"""A scaling law by its name, or from the file that `meshplan fit` saves."""

import os
from pathlib import Path

from meshplan.catalog.laws import law_named, law_names
from meshplan.errors import InputError
from meshplan.readers.documents import check_version, read_document
from meshplan.readers.text import naming
from meshplan.spec.law import Law


def load_law(name_or_path: str | Path) -> str | Law:
    """The catalogue's name for a law, or the law in a file."""
    text = str(name_or_path)
    path = Path(os.path.expanduser(text))
    is_name = isinstance(name_or_path, str) and text.strip().lower() in law_names()
    if is_name or not (os.path.isfile(path) or path.suffix or os.sep in text):
        return law_named(text).name
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl"):
        raise InputError(f"{path} is a table, not a law. Make a law from it with `meshplan fit -o law.json`.")
    data = read_document(path)
    with naming(str(path)):
        check_version(data, "law")
        if not isinstance(data, dict) or "objective" in data:
            raise InputError("this is not a law's file. Save one with `meshplan fit LOSSES -o law.json`.")
        return Law.parse(data)
