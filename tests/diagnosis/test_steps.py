import random

import pytest
from diagnosis.made_up import causes, from_log, megatron_log, noisy

SEEDS = range(5)


def of_times(times, seed, **options):
    return from_log(megatron_log(noisy(times, seed), **options))


@pytest.mark.parametrize("noise", [0, 0.003, 0.02, 0.04])
def test_a_steady_run_with_a_warm_up_and_one_hiccup_has_no_suspect(noise):
    for seed in range(15):
        draw = random.Random(seed)
        times = [60, 9, 7] + [5.0] * draw.choice([12, 40, 300])
        times[draw.randrange(5, len(times))] *= 1.8
        assert causes(from_log(megatron_log(noisy(times, seed, noise)))) == [], seed


@pytest.mark.parametrize(
    ("period", "length", "every"), [(4, 1, 1), (10, 1, 1), (50, 1, 1), (40, 12, 1), (10, 1, 10)]
)
def test_pauses_are_found_with_their_period_and_cost(period, length, every):
    times = [5 + 15 / length * (1 <= (step + 1) % period <= length) for step in range(6 * period + 3)]
    for seed in SEEDS:
        result = of_times(times, seed, every=every)
        assert causes(result) == ["periodic-pauses"]
        assert f"Every {period * every} steps" in result.suspects[0].evidence
        assert result.suspects[0].explains_s == pytest.approx(15 / period, rel=0.25)
        assert result.measured_s == pytest.approx(5, rel=0.02)


def test_pauses_that_worsen_among_stray_hiccups_are_still_periodic():
    times = [5 + (step % 20 == 0) * (4 + step / 20) + (step in (33, 47, 111)) for step in range(1, 200)]
    assert "Every 20 steps" in of_times(times, 0).suspects[0].evidence


def test_pauses_are_tied_to_checkpoints_and_cheap_ones_are_no_fault():
    def run(pause):
        times = [5 + pause * (step % 50 == 1) for step in range(1, 300)]
        return of_times(
            times, 0, after=lambda step: f"saving checkpoint at iteration {step}\n" * (step % 50 == 0)
        )

    assert "a checkpoint" in run(60).suspects[0].evidence
    assert causes(run(2)) == []


@pytest.mark.parametrize("at", [20, 100, 185])
def test_a_lasting_drop_is_placed_and_cannot_be_told_from_a_bad_link(at):
    for seed in SEEDS:
        result = of_times([100] * (at - 1) + [100 * 149 / 140] * (201 - at), seed)
        assert causes(result) == ["slow-rank", "network"]
        assert f"At step {at}," in result.suspects[0].evidence
        assert result.suspects[0].explains_s == pytest.approx(6.4, abs=1.2)


def test_drift_jitter_and_stalls_are_told_apart():
    for seed in SEEDS:
        draw = random.Random(seed)
        assert causes(of_times([5 + step / 200 for step in range(200)], seed)) == ["drift"]
        assert causes(of_times([draw.uniform(8, 11.3) for _ in range(200)], seed))[0] == "uneven-batches"
        stalls = [5 + (draw.random() < 0.1) * draw.uniform(3, 12) for _ in range(300)]
        assert causes(of_times(stalls, seed))[0] == "data-loading"


def test_a_run_that_speeds_up_has_no_suspect():
    result = of_times([6] * 60 + [5] * 60, 0)
    assert (causes(result), "quicker" in result.notes[0]) == ([], True)


def test_a_long_series_is_thinned_and_keeps_its_peak():
    steps = from_log(megatron_log([5] * 3000 + [50] + [5] * 3000)).steps
    assert len(steps) <= 2000
    assert (3001, 50) in steps
