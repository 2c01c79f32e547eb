"""Budgets without hardware."""

import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshplan.budget.decide import decide
from meshplan.budget.request import BudgetRequest
from meshplan.charts.budget import budget_figures
from meshplan.formatting import plain


def budget(**keys):
    return decide(BudgetRequest.parse(keys))


def powers(least, most):
    return st.floats(least, most).map(lambda power: 10**power)


def test_gophers_budget_buys_about_chinchilla(cli):
    answer = cli("budget", "--flops", "5.76e23", "--json").json
    assert answer["params"] == pytest.approx(72.4e9, rel=1e-3)
    assert 6 * answer["params"] * answer["tokens"] == pytest.approx(5.76e23)
    expected = 1.81686 + 482.006 / answer["params"] ** 0.34781 + 2085.43 / answer["tokens"] ** 0.36585
    assert answer["loss"] == pytest.approx(expected)
    assert answer["warnings"] == []
    sizes = {each["law"]: each["params"] for each in answer["laws"]}
    assert [sizes["chinchilla"], sizes["chinchilla-unrounded"]] == pytest.approx([32.2e9, 40.4e9], rel=2e-3)


def test_the_text_names_the_law_the_known_models_and_what_is_unconfirmed(cli):
    outcome = cli("budget", "--flops", "1e26")
    for word in ("Besiroglu", "GPT-3", "Gopher", "Chinchilla", "PaLM", "Llama 3", "unconfirmed"):
        assert word in outcome.out
    assert "extrapolates far" in outcome.err


def test_a_target_loss_with_inference_gives_sardanas_example():
    answer = budget(target_loss=1.947, inference_tokens="2T", law="sardana")
    assert [answer.params, answer.tokens, answer.loss] == pytest.approx([2.418e10, 2.657e12, 1.947], rel=3e-4)


def test_smaller_for_longer_follows_the_closed_form():
    answer = budget(flops=1e23)
    half = answer.smaller[1]
    needed = (2085.43 / (answer.loss - 1.81686 - 482.006 / (answer.params / 2) ** 0.34781)) ** (1 / 0.36585)
    assert half.tokens == pytest.approx(needed)
    assert half.extra_flops == pytest.approx(needed / answer.tokens / 2 - 1)
    assert half.break_even_inference_tokens * answer.params == pytest.approx(half.extra_flops * 1e23)
    assert answer.smaller[-1].tokens is None


def test_scarce_data_picks_its_law_and_a_smaller_model():
    answer = budget(flops=9.3e21, unique_tokens="25B")
    assert answer.law.name == "muennighoff"
    assert answer.loss < 2.225644  # the better of that paper's two runs at this budget
    assert answer.params < budget(flops=9.3e21, law="muennighoff").params
    assert "borrows" in budget(flops=1e22, unique_tokens="25B", law="chinchilla").notes[0]


def test_experts_lower_the_loss_and_count_towards_the_cap():
    assert budget(flops=1e21, moe=True).loss < budget(flops=1e21, law="moe").loss
    capped = budget(flops=1e24, moe=True, max_params="100B")
    assert capped.params == pytest.approx(100e9)
    assert 6 * capped.active_params * capped.tokens == pytest.approx(1e24)


@given(
    powers(12, 32),
    st.none() | powers(3, 20),
    st.none() | powers(6, 20),
    st.none() | powers(6, 16),
    st.booleans(),
)
def test_any_request_spends_its_budget_within_its_cap_and_can_be_drawn(flops, served, unique, cap, moe):
    with warnings.catch_warnings(action="error"):
        answer = budget(flops=flops, inference_tokens=served, unique_tokens=unique, max_params=cap, moe=moe)
        json.dumps([plain(answer), budget_figures(answer)], allow_nan=False)
    assert 6 * answer.active_params * answer.tokens == pytest.approx(flops)
    assert answer.params <= (cap or answer.params) * (1 + 1e-12)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("", 2, "No budget"),
        ("--hardware h100 --chips 64", 2, "for how long"),
        ("--flops 1e22 --target-loss 2", 2, "Give one"),
        ("--flops lots", 2, "not a number"),
        ("--flops -1", 2, "flops"),
        ("--days 30", 2, "--hardware"),
        ("--flops 1e22 --price 2", 2, "only to a run on hardware"),
        ("--flops 1e22 --mtbf-hours 100", 2, "only to a run on hardware"),
        ("--flops 1e22 -o out", 2, "only to a run on hardware"),
        ("--flops 1e22 --experts 16", 2, "--moe"),
        ("--flops 1e22 --moe --experts 4", 2, "--top-k"),
        ("--flops 1e22 --moe --law kaplan", 2, "dense"),
        ("--flops 1e22 --law 20-tokens --inference-tokens 1T", 2, "fixed rule"),
        ("--flops 1e22 --law chinchila", 2, "Did you mean"),
        ("--hardware h100 --days 3", 2, "--chips"),
        ("--hardware h100 --chips 8 --days 3 --money 1M", 2, "Leave out one"),
        ("--target-loss 1.5", 1, "No budget reaches"),
        ("--target-loss 2 --max-params 100M", 1, "No budget reaches"),
        ("--money 10 --days 30", 1, "one chip"),
    ],
)
def test_refusals(cli, flags, status, cause):
    outcome = cli("budget", *flags.split())
    assert (outcome.status, outcome.out) == (status, "")
    assert cause in outcome.err


def test_a_budget_prints_as_its_answer():
    assert repr(budget(flops=5.76e23)).startswith("<Budget 72.4B parameters on 1.33T tokens: loss 1.97")
    assert " active) on " in repr(budget(flops=1e21, moe=True))
