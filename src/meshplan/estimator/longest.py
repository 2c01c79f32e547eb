"""The longest sequence that a job's layout has room for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from meshplan.cost.arrays import take
from meshplan.cost.price import Price
from meshplan.cost.table import Constants, Jobs
from meshplan.spec.job import Job

# Lengths are multiples of _STEP tokens for each cp rank, which suits the kernels.
_STEP, _MOST_STEPS = 128, 2**17
_TRIED = 8  # lengths in each round


def longest_sequences(jobs: Sequence[Job], table: Jobs, k: Constants, own_fits: Sequence[bool]) -> list[int]:
    """For each job, the longest sequence that does not run out of memory, or 0 if none fits.

    `own_fits` says whether the job's own length fits. The microbatch stays as it is, and the model's context
    limit is ignored. Each round tries several lengths between the longest that fits and the shortest that
    fails.
    """
    unit = _STEP * table.layout.cp
    own = np.array([job.workload.seq_len for job in jobs])
    # In units: the longest that is known to fit, and the shortest that is known not to.
    fitting = np.where(own_fits, own // unit, 0)
    failing = np.where(own_fits, _MOST_STEPS // table.layout.cp + 1, -(-own // unit))
    while (rows := np.flatnonzero(failing - fitting > 1)).size:
        low, high = fitting[rows], failing[rows]
        shares = np.arange(1, _TRIED + 1)[:, None] / (_TRIED + 1)
        tried = np.clip(np.round(np.maximum(low, 1) ** (1 - shares) * high**shares), low + 1, high - 1)
        some = {name: take(each, rows) for name, each in k.items()}
        fits = Price(replace(take(table, rows), seq_len=tried * unit[rows]), some).fullness <= 1
        failing[rows] = np.where(fits, high, tried).min(axis=0)
        fitting[rows] = np.where(fits & (tried < failing[rows]), tried, low).max(axis=0)
    return list(np.maximum(fitting * unit, own * np.array(own_fits)).tolist())
