"""Faults that are really there. benchmarks/faults.py has weaker ones, clean runs and more layouts."""

import pytest
from diagnosis.injected import FAULTS, Trial, diagnosed

pytestmark = pytest.mark.engine


def test_each_fault_is_named_first(tmp_path):
    trials = [
        Trial(
            fault,
            (("dp", 1), ("pp", 2)) if fault == "stage-imbalance" else (("dp", 2),),
            4,
            rank=1,
            variant=True,
        )
        for fault in FAULTS
    ]
    results = diagnosed(trials, tmp_path)
    assert [result.suspects[0].cause for result in results] == list(FAULTS)
    assert results[0].suspects[0].evidence.startswith("Rank 1 ")
