import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshplan.cost.calendar import Reliability, assumed_price, checkpoint_interval_s, goodput, training_run
from meshplan.errors import NoAnswerError
from meshplan.spec.cluster import Cluster


def simulate(intervals, interval, checkpoint, restart, mtbf, seed):
    """Play a run out event by event: its length and its failures."""
    draw = random.Random(seed).expovariate
    clock, failures, next_failure, restarting = 0.0, 0, draw(1 / mtbf), False
    while intervals:
        end = clock + (restart if restarting else interval + checkpoint)
        if next_failure < end:
            clock, failures, restarting = next_failure, failures + 1, True
            next_failure += draw(1 / mtbf)
        else:
            clock, intervals, restarting = end, intervals - (not restarting), False
    return clock, failures


@pytest.mark.parametrize(
    ("chips", "restart", "checkpoint", "every"),
    [(16384, 10, 10, None), (100_000, 20, 120, None), (16384, 60, 300, 240), (65536, 0, 60, 5)],
)
def test_closed_form_agrees_with_a_simulation(chips, restart, checkpoint, every):
    reliability = Reliability(
        restart_minutes=restart, checkpoint_seconds=checkpoint, checkpoint_every_minutes=every
    )
    interval = checkpoint_interval_s(chips, reliability)
    run = training_run(200_000 * interval, 1, Cluster(hardware="h100", chips=chips), 2, reliability)
    mtbf = reliability.mtbf_hours * 3600 / chips
    clock, failures = simulate(200_000, interval, checkpoint, restart * 60, mtbf, seed=1)
    assert run.days * 86400 == pytest.approx(clock, rel=0.01)
    assert run.expected_failures == pytest.approx(failures, rel=0.03)


def test_the_default_rate_is_llama_3s():
    run = training_run(1e12, 1e6, Cluster(hardware="h100", chips=16384))
    assert run.expected_failures / run.days * 54 == pytest.approx(419, rel=1e-4)


def test_rare_failures_give_youngs_interval():
    reliability = Reliability(mtbf_hours=1e5, checkpoint_seconds=30)
    assert checkpoint_interval_s(8, reliability) == pytest.approx(
        math.sqrt(2 * 30 * 1e5 * 3600 / 8), rel=1e-3
    )


@given(st.integers(1, 100_000), st.floats(1, 600), st.floats(0.1, 60))
def test_no_interval_beats_the_best_and_more_chips_never_help(chips, checkpoint, every):
    best = Reliability(checkpoint_seconds=checkpoint)
    fixed = Reliability(checkpoint_seconds=checkpoint, checkpoint_every_minutes=every)
    assert 0 < goodput(chips, fixed) <= goodput(chips, best) + 1e-12 < 1
    assert goodput(2 * chips, best) < goodput(chips, best)


def test_cost_uses_the_given_price_and_marks_a_default():
    cluster = Cluster(hardware="h100", chips=10)
    own, default = training_run(86400, 1, cluster, 3.0), training_run(86400, 1, cluster)
    assert own.ideal_days == 1
    assert own.cost == pytest.approx(own.days * 24 * 10 * 3.0)
    assert (own.price_assumed, default.price_assumed) == (False, True)
    assert "assumption" in default.assumptions[-1]
    assert not any("price" in sentence for sentence in own.assumptions)


def test_assumed_prices_rise_with_the_generation():
    names = ("v100-32gb", "a100-80gb", "h100", "h200", "b200")
    prices = [assumed_price(Cluster(hardware=name, chips=8)) for name in names]
    assert prices == sorted(set(prices))


def test_a_cluster_that_fails_faster_than_it_restarts_has_no_answer():
    with pytest.raises(NoAnswerError, match="never finishes"):
        goodput(100_000, Reliability(mtbf_hours=10))
