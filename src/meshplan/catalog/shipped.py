"""The data files that ship inside the package."""

import json
from functools import cache
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent / "data"


@cache
def shipped(name: str) -> dict[str, Any]:
    """A JSON file's content. Every caller gets the same object, so none may change it."""
    data: dict[str, Any] = json.loads((DATA / name).read_bytes())
    return data
