"""The published runs that ship with meshplan."""

import json
from functools import cache
from typing import Any

from meshplan.catalog.shipped import DATA
from meshplan.spec.job import Job

PRETRAINING, FINETUNING = "runs.jsonl", "finetuning_runs.jsonl"


@cache
def rows_in(name: str) -> list[dict[str, Any]]:
    """As plain data, which is all that finding a near run needs."""
    return [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]


def published_rows() -> list[dict[str, Any]]:
    """Pre-training first."""
    return rows_in(PRETRAINING) + rows_in(FINETUNING)


@cache
def published_runs() -> tuple[Job, ...]:
    return tuple(map(Job.parse, published_rows()))
