"""The published runs that are most like a job."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from meshplan.estimator.result import NearbyRun
from meshplan.evidence.likeness import Traits, squared_distances, traits_of, traits_of_row
from meshplan.evidence.published import published_rows
from meshplan.spec.job import Job

SHOWN = 3
NEAR = 2.0  # a run further off than this says little about the job


@cache
def _timed() -> tuple[list[dict[str, Any]], list[Traits]]:
    """The published runs that have a step time, and their traits."""
    rows = [row for row in published_rows() if "step_time_s" in row["measured"]]
    return rows, [traits_of_row(row) for row in rows]


@cache
def _nearby(index: int) -> NearbyRun:
    row = _timed()[0][index]
    cluster, workload, layout = row["cluster"], row["workload"], row["layout"]
    degrees = [f"{key}{layout[key]}" for key in ("dp", "tp", "cp", "pp", "ep") if layout.get(key, 1) > 1]
    trained = "LoRA of " if row.get("recipe", {}).get("lora") else ""
    description = (
        f"{trained}{row['model']['name']} on {cluster['chips']:,} {cluster['hardware']}, "
        f"{' '.join([row['stack']['framework'], *degrees])}, {workload['precision']}, "
        f"{workload['global_batch']:,} × {workload['seq_len']:,} tokens ({row['source']['key']})"
    )
    return NearbyRun(row["id"], description, row["source"]["url"], row["measured"]["step_time_s"])


def nearest_runs(jobs: Sequence[Job]) -> list[tuple[NearbyRun, ...]]:
    distances = squared_distances([traits_of(job) for job in jobs], _timed()[1])
    distances = distances.round(6)  # so that ties fall the same way in a batch of any size
    rows, found = np.arange(len(jobs)), []
    for _ in range(SHOWN):
        best = distances.argmin(axis=1)
        found.append(np.where(distances[rows, best] <= NEAR**2, best, -1).tolist())
        distances[rows, best] = np.inf
    return [tuple(_nearby(index) for index in near if index >= 0) for near in zip(*found, strict=True)]
