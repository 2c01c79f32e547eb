"""The published laws against the figures that their sources give."""

from dataclasses import replace
from math import inf, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshplan.catalog.laws import known_models, law_named, law_names
from meshplan.errors import InputError
from meshplan.laws.extrapolation import extrapolation
from meshplan.laws.hyperparameters import deepseek, hyperparameters, step_law
from meshplan.laws.surface import Surface, training_flops

PF_DAY = 8.64e19
DERIVED = [name for name in law_names() if law_named(name).rule is None]
budgets = st.floats(18, 27).map(lambda power: 10**power)


def surface(name, **circumstances):
    return Surface.of(law_named(name), **circumstances)


def test_known_models_tokens_a_parameter_and_flops():
    models = {name: (params, tokens) for name, params, tokens in known_models()}
    ratios = [
        models[name][1] / models[name][0] for name in ("GPT-3", "Gopher", "MT-NLG", "PaLM", "Chinchilla")
    ]
    assert ratios == pytest.approx([1.714, 1.071, 0.5094, 1.444, 20], rel=5e-4)
    assert training_flops(*models["Gopher"]) == pytest.approx(5.04e23)
    assert training_flops(*models["Chinchilla"]) == pytest.approx(5.88e23)
    assert [training_flops(7e9, 1e12), training_flops(70e9, 1.4e12)] == pytest.approx([4.2e22, 5.88e23])
    assert training_flops(7e9, 1e12) / 1e15 / (365.25 * 86400) == pytest.approx(1.331, rel=5e-4)


def test_chinchilla_as_quoted():
    law = surface("chinchilla")
    assert [law.loss(175e9, 300e9), law.loss(70e9, 1.4e12)] == pytest.approx([2.002, 1.936], abs=5e-4)
    assert (law.loss(2e9, inf) - law.E) / (law.loss(1e9, inf) - law.E) == pytest.approx(0.79, abs=5e-5)
    assert (law.loss(inf, 2e9) - law.E) / (law.loss(inf, 1e9) - law.E) == pytest.approx(0.8236, abs=5e-5)
    assert np.log10(law.best_params(1e23) / law.best_params(1e22)) == pytest.approx(0.4516, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "ratios", "size"),
    [
        ("chinchilla", (62.44, 78.02, 92.43, 121.8), 32.2e9),
        ("chinchilla-unrounded", (41.43, 50.61, 58.93, 75.53), 40.4e9),
        ("20-tokens", (20, 20, 20, 20), sqrt(5.76e23 / 120)),
    ],
)
def test_best_tokens_a_parameter(name, ratios, size):
    flops = np.array([1e22, 1e23, 5.76e23, 1e25])
    params = surface(name).best_params(flops)
    assert flops / 6 / params**2 == pytest.approx(ratios, rel=5e-4)
    assert params[2] == pytest.approx(size, abs=0.05e9)


def test_besiroglus_refit():
    flops = np.array([1e22, 1e23, 5.76e23, 1e25])
    law = surface("besiroglu")
    assert (flops / 6 / law.best_params(flops) ** 2)[[0, 2, 3]] == pytest.approx([20.3, 18.3, 17.1], abs=0.05)
    assert law.best_params(5.76e23) == pytest.approx(72.4e9, abs=0.05e9)
    # The other worked values come from the constants as the paper prints them, to four places.
    printed = replace(law, E=1.8172, A=482.01, B=2085.43, alpha=0.3478, beta=0.3658)
    assert flops / 6 / printed.best_params(flops) ** 2 == pytest.approx(
        [20.37, 19.22, 18.39, 17.11], rel=5e-4
    )


def test_kaplan_has_its_single_variable_laws_as_limits():
    law = surface("kaplan")
    assert law.loss(1e9, inf) == pytest.approx((8.8e13 / 1e9) ** 0.076)
    assert law.loss(inf, 1e10) == pytest.approx((5.4e13 / 1e10) ** 0.095)
    assert law.best_params(PF_DAY) == pytest.approx(1.3e9)
    assert law.best_params(10 * PF_DAY) / law.best_params(PF_DAY) == pytest.approx(10**0.73)


def test_sardanas_worked_example():
    def optimum(served):
        law = surface("sardana", inference_tokens=served)
        flops = law.flops_for(1.947)
        params = law.best_params(flops)
        return np.array([params, flops / 6 / params, flops + 2 * params * 2e12])

    assert optimum(2e12)[:2] == pytest.approx([2.418e10, 2.657e12], rel=3e-4)
    assert optimum(2e12) / optimum(0) == pytest.approx([0.7096, 1.4677, 0.9522], abs=1e-4)


def test_muennighoffs_worked_examples():
    law = surface("muennighoff", unique_tokens=25e9)
    assert [law.loss(6.34e9, 242e9), law.loss(8.67e9, 178e9)] == pytest.approx([2.225644, 2.226963], abs=1e-6)


def test_the_joint_moe_law_gives_the_papers_row_for_eight_experts():
    law = law_named("moe", expansion=8)
    # An exponent is c + 2.2·d, and c, d and the paper's row are each printed to four places.
    assert [law.alpha, law.beta, law.E] == pytest.approx([0.1676, 0.2338, 1.3637], abs=4.2 * 5e-5)
    assert list(law.constants.values())[1:3] == pytest.approx([21.840, 119.84], rel=5e-5)
    assert Surface.of(law).best_loss(1e21) < surface("moe").best_loss(1e21)


def test_batch_and_learning_rate():
    assert deepseek(1e23) == pytest.approx((9.743e6, 4.158e-4), rel=2e-4)
    assert step_law(7e9, 1.4e12) == pytest.approx((4.999e6, 9.166e-4), rel=2e-4)
    ranges = hyperparameters(7e9, 1.4e12)
    assert ranges.batch_tokens == pytest.approx((4.999e6, 9.743e6 * 0.588**0.3271), rel=2e-4)
    assert ranges.learning_rate == pytest.approx((4.158e-4 * 0.588**-0.125, 9.166e-4), rel=2e-4)


@given(st.sampled_from(DERIVED), budgets, st.sampled_from([inf, 1e10, 1e12]))
def test_no_size_on_a_fine_grid_beats_the_optimum(name, flops, unique):
    law, sizes = surface(name, unique_tokens=unique), np.geomspace(1e6, 1e14, 4000)
    assert law.best_loss(flops) <= law.loss(sizes, flops / 6 / sizes).min() + 1e-9


@given(st.sampled_from(law_names()), budgets)
def test_inverses_return_the_budget_and_the_tokens(name, flops):
    law = surface(name)
    params, loss = law.best_params(flops), law.best_loss(flops)
    assert law.tokens_for(params, loss) == pytest.approx(flops / 6 / params, rel=1e-6)
    if law.token_decay is None:  # the search inside a search is too slow to repeat
        assert law.flops_for(loss) == pytest.approx(flops, rel=1e-6)


@given(budgets, st.floats(9, 15))
def test_counting_inference_gives_the_cheapest_lifetime_for_its_loss(flops, power):
    law, served = surface("besiroglu", inference_tokens=10**power), 10**power
    params = law.best_params(flops)
    sizes = params * np.array([0.9, 1, 1.1])
    lifetime = 6 * sizes * law.tokens_for(sizes, law.best_loss(flops)) + 2 * sizes * served
    assert lifetime.argmin() == 1


def test_what_cannot_be_reached_takes_infinitely_much():
    law = surface("besiroglu")
    assert law.flops_for(1.8) == inf
    assert law.tokens_for(1e6, 2.0) == inf


def test_extrapolation_is_reported_only_far_from_the_data():
    law = law_named("besiroglu")
    assert extrapolation(law, 70e9, 1.4e12) is None
    assert "1.6T parameters is 100× the most" in extrapolation(law, 1.6e12, 1e12)
    assert "tokens a parameter" in extrapolation(law, 1e9, 2e12)


def test_an_unknown_law_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean kaplan"):
        law_named("caplan")
