"""The closed forms for how often a pipeline gathers its chunks again, against a walk of the schedule."""

from itertools import product

import numpy as np
import pytest
from jobs import job

from meshplan.cost.data_parallel import ends_refetch_count, refetch_count
from meshplan.cost.schedules import refetches
from meshplan.trainers.table import table_of


@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_the_closed_forms_count_what_the_schedule_does(schedule):
    for (pp, vpp), rounds in product([(2, 4), (4, 4), (4, 5), (4, 8)], [1, 2, 8]):
        layout = {"pp": pp, "vpp": vpp, "schedule": schedule, "framework": "torchtitan"}
        table = table_of([job(chips=pp, batch=pp * rounds, **layout)])
        for rank, end in ((0, 0), (pp - 1, -1)):
            walked = refetches(schedule, pp, vpp, pp * rounds, rank, 3)
            assert refetch_count(table, rank) == pytest.approx(np.mean(walked))
            assert ends_refetch_count(table, rank) == pytest.approx(walked[end])
