"""What is shown is what is computed, and the closed forms agree with each other and with brute force."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from roofline.roofline_presets import DEEPSEEK, GB200, H100, H800, LLAMA_13B, LLAMA_70B, V5P, at

from meshplan.cost.simulator import simulate
from meshplan.roofline import dense, experts, formulary, mixed, pipeline, pods
from meshplan.roofline.formulary import ALL_SYMBOLS, SYMBOLS
from meshplan.roofline.notation import quantity, written
from meshplan.roofline.symbols import PER_CHIP, F, N

REST = {"array_bytes": 1e9, "members": 24, "tokens": 15e12, "hbm_bandwidth": 3e12, "ep": 4}
REST |= {"flops_factor": 0.7, "link_factor": 0.8, "network_factor": 0.9}


def powers(most):
    return st.integers(0, most).map(lambda exponent: 2**exponent)


scopes = st.builds(
    lambda model, chip, **changes: at(LLAMA_13B, model, chip, REST, **changes),
    st.sampled_from([LLAMA_70B, LLAMA_13B, DEEPSEEK]),
    st.sampled_from([V5P, H100, H800, GB200]),
    dp=powers(13),
    tp=powers(7),
    batch_tokens=st.integers(10**4, 10**8),
    sustained=st.booleans(),
)


def as_python(text):
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    for shown, meant in {
        "×": "*",
        "−": "-",
        "^": "**",
        "⌈": "ceil(",
        "⌉": ")",
        "⌊": "floor(",
        "⌋": ")",
        "≤": "<=",
    }.items():
        text = text.replace(shown, meant)
    return text


@pytest.mark.parametrize(
    "scope",
    [
        at(LLAMA_13B, REST),
        at(LLAMA_13B, DEEPSEEK, H800, REST, ep=64, tp=16, sustained=True),
        at(LLAMA_13B, H100, REST, dp=2, tp=2, members=4),
    ],
)
def test_each_substituted_form_works_out_to_its_value(scope):
    checked = 0
    for symbol in ALL_SYMBOLS:
        forms = written(symbol, scope)
        if forms.substituted and "argmin" not in forms.substituted.text and math.isfinite(scope[symbol]):
            by_hand = eval(as_python(forms.substituted.text), dict(vars(math)))
            assert by_hand == pytest.approx(scope[symbol], rel=3e-3), symbol.key  # values show four figures
            checked += 1
    assert checked > 130


def test_mathml_is_well_formed_and_names_its_terms():
    scope = at(LLAMA_13B, H100, REST)
    for symbol in ALL_SYMBOLS:
        forms = written(symbol, scope)
        for form in filter(None, (forms.symbolic, forms.substituted)):
            keys = {node.get("data-key") for node in ElementTree.fromstring(form.mathml).iter()}
            assert keys >= {term.key for term in forms.terms}
        assert {term.key for term in forms.terms} <= SYMBOLS.keys()


def test_a_formula_shows_the_branch_that_applies():
    forms = written(dense.DATA.comms, at())
    assert forms.symbolic.text == "8·D·E·F / W_DP"
    assert forms.substituted.text == "8 × 8,192 × 1 × 28,672 / 3.6e11"
    assert written(SYMBOLS["tp_link"], at(H100)).conditions == ("TP ≤ G",)
    assert written(SYMBOLS["tp_link"], at(H100, tp=16)).conditions == ("TP > G",)


def test_keys_are_unique():
    assert len(formulary.SYMBOLS) == len(formulary.ALL_SYMBOLS)


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (4.5e11, "bytes/s", "450 GB/s"),
        (0.2727, "share", "27.3%"),
        (28672, "", "28,672"),
        (4194304, "tokens", "4.19M"),
        (math.inf, "ratio", "∞"),
        (0, "bytes", "0 B"),
        (999.9e9, "bytes", "1 TB"),
    ],
)
def test_quantities_read_well(value, unit, text):
    assert quantity(value, unit) == text


@given(scopes)
def test_verdicts_agree_with_thresholds(scope):
    dp, tp = scope.given["dp"], scope.given["tp"]
    weights_hide = dp == 1 or scope.given["batch_tokens"] / dp > scope[dense.DP_FLOOR]
    assert scope[dense.DATA.compute_bound] == scope[dense.SHARDED.compute_bound] == weights_hide
    assert weights_hide == (dp == 1 or dp <= scope[dense.DP_MAX_CHIPS])
    activations_hide = tp == 1 or tp <= scope[dense.TP_MAX]
    assert scope[dense.TENSOR.compute_bound] == activations_hide
    split_hides = dp == 1 or scope[PER_CHIP] > scope[mixed.SPLIT_FLOOR]
    assert scope[mixed.MIXED.compute_bound] == (split_hides and activations_hide)
    one_slice = scope[pods.SLICES] == 1
    assert scope[pods.PODS.compute_bound] == (one_slice or scope[pods.SLICE_TOKENS] > scope[pods.SLICE_FLOOR])
    assert scope[experts.EXPERT.compute_bound] == (scope[F] > scope[experts.EP_MIN_WIDTH])
    enough_layers = scope[pipeline.STAGE_LAYERS] > scope[pipeline.MIN_STAGE_LAYERS]
    assert scope[pipeline.PIPELINE.compute_bound] == enough_layers


@given(scopes)
def test_no_split_beats_the_optimum(scope):
    chips = round(scope[N])

    def comms(tp):
        return mixed.MIXED.comms.value(mixed.at_fixed_chips(scope, tp))

    assert comms(scope[mixed.TP_BEST]) == min(comms(2**power) for power in range(chips.bit_length()))
    between = comms(np.geomspace(1, chips, 3000)[1:-1])  # at either end one group vanishes, and is free
    assert comms(scope[mixed.TP_OPT]) <= between.min() * 1.001


@given(scopes)
def test_nothing_is_nan_or_negative(scope):
    assert all(scope[symbol] >= 0 for symbol in ALL_SYMBOLS)


def test_a_group_of_one_sends_nothing():
    scope = at(H100, DEEPSEEK, dp=1, tp=1, pp=1, ep=1)
    alone = (
        dense.DATA,
        dense.SHARDED,
        dense.TENSOR,
        mixed.MIXED,
        experts.EXPERT,
        pipeline.PIPELINE,
        pods.PODS,
    )
    assert [scope[clocks.comms] for clocks in alone] == [0] * 7


def test_eight_bits_leave_the_thresholds_where_they_were():
    """Twice the FLOP/s, and half the bytes, which is twice the bandwidth."""
    eight_bit = at(peak_flops=2 * 4.59e14, link_bandwidth=2 * 1.8e11)
    assert (eight_bit[dense.DP_FLOOR], eight_bit[dense.TP_MAX]) == (at()[dense.DP_FLOOR], at()[dense.TP_MAX])


def test_days_take_the_paper_peak_in_both_modes():
    assert at(REST, sustained=True)[SYMBOLS["days"]] == at(REST)[SYMBOLS["days"]]


def test_the_listings_move_the_bytes_of_the_closed_forms():
    b, d, e, f, dp, tp = 2e6, 7168, 257, 2048, 512, 8
    scope = at(DEEPSEEK)
    closed = {
        "dp": (0, 8 * d * e * f),
        "fsdp": (4 * d * e * f, 8 * d * e * f),
        "tp": (4 * b * d, 4 * b * d),
        "fsdp_tp": (4 * b * d / dp + 4 * d * e * f / tp, 4 * b * d / dp + 8 * d * e * f / tp),
    }
    for key, expected in closed.items():
        assert [scope[SYMBOLS[f"{key}_{way}_bytes"]] for way in ("forward", "backward")] == list(expected)


@given(st.integers(1, 12), st.integers(1, 30))
def test_pipeline_forms_match_the_simulator(pp, microbatches):
    scope, slot = at(pp=pp, microbatches=microbatches), [1.0] * pp
    gpipe, alternating, deferred = (
        simulate(schedule, pp, 1, microbatches, slot, slot, slot)
        for schedule in ("gpipe", "1f1b", "zero-bubble")
    )
    assert gpipe.duration_s == alternating.duration_s == scope[pipeline.SLOTS]
    assert alternating.bubble_share == pytest.approx(scope[pipeline.BUBBLE])
    assert deferred.duration_s == scope[pipeline.DEFERRED_SLOTS]
    assert max(gpipe.peak_in_flight) == scope[pipeline.GPIPE_HELD]
    assert max(alternating.peak_in_flight) == scope[pipeline.HELD]
