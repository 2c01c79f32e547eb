"""The published runs that ship with meshplan."""

import json
from functools import cache
from typing import Any

from meshplan.catalog.constants import CONSTANTS_FILE
from meshplan.spec.job import Job


@cache
def published_rows() -> list[dict[str, Any]]:
    """As plain data, which is all that finding a near run needs."""
    return [json.loads(line) for line in CONSTANTS_FILE.with_name("runs.jsonl").read_bytes().splitlines()]


@cache
def published_runs() -> tuple[Job, ...]:
    return tuple(Job.parse(row) for row in published_rows())
