import csv
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import huber

from meshplan.errors import InputError
from meshplan.formatting import plain
from meshplan.laws.fit import fit_law
from meshplan.laws.solver import Problem
from meshplan.readers.losses import LossTable, Run, read_losses

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "losses.csv"
TRUTH = {"E": 1.8, "A": 480, "B": 2100, "alpha": 0.35, "beta": 0.37}
GRID = [(n, n * ratio) for n in (2e7, 6e7, 2e8, 6e8, 2e9) for ratio in (3, 10, 30, 100)]


def table(points, noise=0.0, seed=0):
    random = np.random.default_rng(seed)
    losses = ((1.8 + 480 / n**0.35 + 2100 / d**0.37) * np.exp(random.normal(0, noise)) for n, d in points)
    runs = (Run(line, *point, loss) for line, (point, loss) in enumerate(zip(points, losses, strict=True), 2))
    return LossTable("runs.csv", tuple(runs), {})


def test_every_real_data_set_reaches_its_reference_objective(shared):
    references = json.loads((shared / "laws" / "index.json").read_text())["files"]
    assert len(references) == 13
    for name, reference in references.items():
        fit = fit_law(read_losses(shared / "laws" / name), 0)
        with (shared / "laws" / name).open() as file:
            n, d, loss = np.array([row[:3] for row in list(csv.reader(file))[1:]], dtype=float).T
        predicted = fit.E + fit.A / n**fit.alpha + fit.B / d**fit.beta
        assert huber(1e-3, np.log(predicted / loss)).sum() == pytest.approx(fit.objective, rel=1e-9), name
        assert fit.objective == pytest.approx(reference["objective"], rel=1e-3), name
        if not fit.law.repetition:
            held = reference["holdout_by_compute"]
            assert fit.holdout.fitted_runs == held["train_rows"], name
            assert 100 * fit.holdout.mean_error == pytest.approx(held["mean_abs_error_pct"], abs=0.01), name


def test_the_chinchilla_runs_give_the_published_errors_and_exponent(shared):
    fit = fit_law(read_losses(shared / "laws" / "chinchilla_epoch.csv"))
    errors = np.array(fit.law.resamples).std(axis=0)
    assert errors[[0, 3, 4]] == pytest.approx([0.026, 0.015, 0.021], rel=0.1)  # Besiroglu et al.'s
    assert fit.iso_flop.size_exponent == pytest.approx(0.5, abs=0.03)
    assert fit.determined


def test_flops_stand_in_for_tokens_in_a_real_export(shared):
    fit = fit_law(read_losses(shared / "laws" / "svg_extracted_data.csv"), 0)
    assert fit.objective == pytest.approx(0.0018260105, rel=1e-3)


def test_real_repeated_data_is_fitted_better_by_its_own_form(shared):
    fit = fit_law(read_losses(shared / "laws" / "datablations_repeated.csv"), 0)
    assert fit.law.repetition
    assert fit.law_objective < 0.8 * fit.objective


def test_exact_runs_give_back_their_law():
    fit = fit_law(table(GRID), 50)
    assert fit.law.constants == pytest.approx(TRUTH, rel=1e-5)
    assert fit.holdout.mean_error < 1e-6
    assert fit.determined
    assert fit.warnings == ()


def test_one_diverged_run_hardly_moves_the_fit():
    runs = table(GRID).runs
    fit = fit_law(LossTable("runs.csv", (*runs, Run(99, 2e8, 4e9, 9.0)), {}), 0)
    assert [fit.alpha, fit.beta] == pytest.approx([0.35, 0.37], abs=0.005)
    assert min(fit.runs, key=lambda run: run.error).line == 99


def test_intervals_usually_hold_the_true_best_size():
    held = 0
    for seed in range(30):
        allocation = fit_law(table(GRID * 2, 0.005, seed), 200).allocations[2]
        truth = (0.35 * 480 / (0.37 * 2100)) ** (1 / 0.72) * (allocation.flops / 6) ** (0.37 / 0.72)
        held += allocation.params_range[0] <= truth <= allocation.params_range[1]
    assert held >= 26  # 95% intervals fall short of this one time in sixty


def test_the_example_gives_its_stated_law_by_both_methods():
    fit = fit_law(read_losses(EXAMPLE))
    assert all(fit.intervals[name][0] < value < fit.intervals[name][1] for name, value in TRUTH.items())
    assert [curve.flops for curve in fit.iso_flop.curves] == pytest.approx(
        [1e18, 3e18, 1e19, 3e19, 1e20, 3e20], 0.01
    )
    assert fit.iso_flop.size_exponent == pytest.approx(0.37 / 0.72, abs=0.03)


def repeated_runs():
    """Muennighoff et al.'s form, written out with their constants."""
    for params in (3e7, 1e8, 3e8, 1e9, 3e9):
        for unique in (1e9, 4e9, 2e10):
            for epochs in (1, 4, 16, 60):
                suited = min(params, 0.0509865 * unique)
                n = suited * (1 + 5.309743 * (1 - np.exp(-(params / suited - 1) / 5.309743)))
                d = unique * (1 + 15.387756 * (1 - np.exp(-(epochs - 1) / 15.387756)))
                loss = 1.869144 + 520.825 / n**0.3526596 + 1487.716 / d**0.3526596
                yield Run(0, params, unique * epochs, loss, unique)


def test_unique_tokens_give_back_the_decay_rates():
    fit = fit_law(LossTable("runs.csv", tuple(repeated_runs()), {}), 50)
    assert list(fit.law.constants.values()) == pytest.approx(
        [1.869144, 520.825, 1487.716, 0.3526596, 0.3526596, 15.387756, 5.309743], rel=1e-3
    )
    assert fit.mean_error < 1e-6
    assert "token_decay" in fit.intervals


def test_the_solvers_derivatives_match_differences():
    problem = Problem.of(
        *np.array([(r.params, r.tokens, r.loss, r.unique_tokens) for r in repeated_runs()]).T
    )
    point, steps = problem.starts()[[14]], 1e-6 * np.eye(7)
    differences = (problem.errors(point + steps)[0] - problem.errors(point - steps)[0]) / 2e-6
    assert problem.errors(point)[1][0] == pytest.approx(differences, abs=1e-7)


@pytest.mark.parametrize("resamples", [0, 100])
def test_runs_at_one_ratio_cannot_determine_the_allocation(resamples):
    fit = fit_law(table([(n, 20 * n) for n in np.geomspace(1e7, 1e9, 12)], 0.002), resamples)
    assert not fit.determined
    assert "move together" in fit.warnings[0]
    assert fit.law.unconfirmed == fit.warnings


def test_a_few_noisy_runs_cannot_determine_the_allocation():
    fit = fit_law(table([(n, d) for n in (1e8, 2e8, 4e8) for d in (2e9, 4e9, 8e9)], 0.01))
    assert not fit.determined


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (GRID[::4], "too few usable runs: 5"),
        ([(1e8, 1e9 * k) for k in range(1, 9)], "only 1 model size"),
        ([(1e8 * k, d) for k in range(1, 5) for d in (1e9, 2e9)], "only 2 token counts"),
    ],
)
def test_too_little_data_is_refused_with_its_cause(points, cause):
    with pytest.raises(InputError, match=cause):
        fit_law(table(points))


def test_the_order_of_rows_changes_nothing_and_progress_reaches_the_end():
    runs, seen = table(GRID, 0.005), []
    backwards = LossTable(runs.name, runs.runs[::-1], {})
    assert fit_law(runs, 100, seen.append).law == fit_law(backwards, 100).law
    assert seen[-1] == 100


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(8, 30), st.floats(0, 3), st.booleans())
def test_nonsense_gives_finite_numbers_and_is_never_trusted(seed, rows, spread, repeats):
    random = np.random.default_rng(seed)
    n, d = 10 ** random.uniform(6, 12, (2, rows))
    loss = 3 * 10 ** (spread * random.uniform(-0.8, 0.8, rows))
    unique = d / random.uniform(1, 50, rows) if repeats else [None] * rows
    with warnings.catch_warnings(action="error"):
        fit = fit_law(LossTable("x", tuple(map(Run, range(rows), n, d, loss, unique)), {}), 40)
    json.dumps(plain(fit), allow_nan=False)
    assert fit.warnings


def test_a_fit_prints_as_its_constants():
    expected = "<Fit to 20 runs: E 1.8, A 480, B 2100, alpha 0.35, beta 0.37; mean error 0.0%>"
    assert repr(fit_law(table(GRID), 0)) == expected
