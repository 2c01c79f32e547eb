import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshplan.budget.decide import decide
from meshplan.budget.purchase import purchase
from meshplan.budget.request import BudgetRequest
from meshplan.budget.shape_search import choose_batch
from meshplan.budget.shapes import model_of, outlines
from meshplan.catalog.models import model_named
from meshplan.errors import InputError, NoAnswerError
from meshplan.readers.hf_config import to_hf_config
from meshplan.readers.models import model_from_config
from meshplan.search.request import PlanRequest
from meshplan.search.winner import fastest
from meshplan.spec.recipe import Recipe


@cache
def budget(**keys):
    return decide(BudgetRequest.parse({"hardware": "h100", "chips": 16} | keys))


def test_the_winner_is_a_config_and_a_job_that_other_commands_take(cli, tmp_path):
    flags = ("--hardware", "h100", "--chips", 16, "--days", 10, "--price", 2)
    answer = cli("budget", *flags, "-o", tmp_path, "--report", tmp_path / "b.html", "--json").json
    estimate = cli("estimate", tmp_path / "job.json", "--json").json
    plan = answer["cluster_plan"]
    assert estimate["fits"]
    assert estimate["step_time_s"] == pytest.approx(plan["estimate"]["step_time_s"])
    assert cli("model", tmp_path / "config.json", "--json").json["params"] == answer["params"]
    assert answer["tokens"] == pytest.approx(
        estimate["tokens_per_s"] * 10 * 86400 * plan["run"]["goodput"], rel=1e-4
    )
    assert plan["run"]["cost"] == pytest.approx(16 * 240 * 2, rel=1e-4)
    assert "Frontier of shapes" in (tmp_path / "b.html").read_text(encoding="utf-8")
    assert "Shapes tried" in cli("budget", *flags).out


def test_the_winner_has_the_lowest_loss_with_tried_shapes_on_both_sides():
    answer = budget(days=10)
    tried = answer.cluster_plan.candidates
    assert answer.loss == min(each.loss for each in tried if each.loss)
    assert tried[0].params < answer.params < tried[-1].params
    assert answer.cluster_plan.run.days <= 10
    low, high = answer.hyperparameters.batch_tokens
    assert low <= answer.cluster_plan.job.workload.tokens <= high


def test_trying_every_shape_near_it_finds_hardly_any_better():
    answer, request = budget(days=10), BudgetRequest(flops=1e20)
    plan, losses = answer.cluster_plan, []
    for outline in outlines(request, with_embeddings=True):
        if 0.5 < outline.params / answer.params < 2:
            asked = PlanRequest(
                model=model_of(outline, request), cluster=plan.job.cluster, workload=plan.job.workload
            )
            tokens = fastest(asked).estimate.tokens_per_s * 10 * 86400 * plan.run.goodput
            losses.append(1.81686 + 482.006 / outline.params**0.34781 + 2085.43 / tokens**0.36585)
    assert len(losses) > 10
    assert answer.loss < min(losses) + 0.003


def test_speed_and_reliability_reach_the_loss():
    plain = budget(days=10)
    assert budget(days=10, seq_len=65536).loss > plain.loss
    assert budget(days=10, hardware="b200").loss < plain.loss
    flaky = BudgetRequest.parse(
        {"hardware": "h100", "chips": 16, "days": 10, "reliability": {"mtbf_hours": 10}}
    )
    assert decide(flaky).loss > plain.loss


def test_limits_shrink_the_model():
    assert 1.6e9 < budget(days=10, max_params=2e9).params <= 2e9
    assert budget(days=10, inference_tokens=1e13).params < budget(days=10).params / 2


def test_memory_overrules_the_law_and_says_so():
    answer = budget(chips=1, days=3650, recipe=Recipe(offload=()))
    assert answer.cluster_plan.estimate.fits
    assert answer.params < 8e9  # 80 GB holds no more, with gradients and Adam's state
    assert any("The law prefers" in warning for warning in answer.warnings)


def test_a_target_loss_is_reached_in_the_fewest_days():
    answer = budget(target_loss=2.3)
    assert 2.3 - 1e-4 < answer.loss <= 2.3
    assert answer.cluster_plan.run.days == min(
        each.days for each in answer.cluster_plan.candidates if each.days
    )


def test_flops_on_hardware_are_spent_to_the_step():
    assert 0.9999e21 < budget(flops=1e21).flops <= 1e21


def test_a_mixture_of_experts_keeps_its_count_through_its_config():
    answer = budget(days=2, moe=True)
    model = model_from_config(answer.cluster_plan.config, "winner")
    assert (model.params, model.active_params) == (answer.params, answer.active_params)
    assert answer.params > 3 * answer.active_params


def test_no_answer_says_why():
    with pytest.raises(NoAnswerError, match="smallest shape"):
        budget(days=1, max_params=1e6)
    with pytest.raises(NoAnswerError, match="one step"):
        budget(chips=1, days=0.001, batch=2**20)


@given(st.floats(1e4, 1e9), st.sampled_from([{}, {"days": 20}, {"chips": 96}]))
def test_money_is_never_overspent(money, split):
    bought = purchase(BudgetRequest.parse({"money": money, "price": 2, **split}))
    assert 0.5 * money <= bought.cluster.chips * bought.days * 24 * 2 <= money * (1 + 1e-12)


@given(st.integers(1, 512), st.floats(4e6, 3e7))
def test_the_batch_lies_in_the_laws_range_and_divides_over_the_chips(chips, low):
    batch = choose_batch(low, 3 * low, chips, 4096)
    assert low <= batch * 4096 <= 3 * low
    assert batch % chips == 0


@pytest.mark.parametrize("moe", [False, True])
def test_shapes_are_sized_exactly_and_split_well(moe):
    request = BudgetRequest(flops=1e20, moe=moe)
    for outline in outlines(request, with_embeddings=True)[::5]:
        model = model_of(outline, request)
        assert (model.params, model.active_params) == (outline.params, outline.size)
        assert model.ffn % 64 == model.head_dim % 64 == 0
        assert model.params < 5e9 or model.hidden < 3072 or model.kv_heads == 8


@pytest.mark.parametrize("name", ["llama-2-70b", "mixtral-8x7b", "qwen3-30b-a3b"])
def test_presets_survive_a_trip_through_a_config(name):
    model = model_named(name)
    assert model_from_config(json.loads(json.dumps(to_hf_config(model))), name).params == model.params


def test_a_shape_that_a_plain_config_cannot_hold_is_refused():
    with pytest.raises(InputError, match="mla"):
        to_hf_config(model_named("deepseek-v3"))
