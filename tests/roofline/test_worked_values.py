"""The worked examples of "How to Scale Your Model" and its companions, corrected where they are wrong.

The expected values in worked_values.json were worked out apart from this package.
"""

import json
from pathlib import Path

import pytest
from roofline.roofline_presets import (
    B200,
    DEEPSEEK,
    GB200,
    GB300,
    H100,
    H800,
    KIMI_K3,
    LLAMA_13B,
    PUBLISHED,
    V5E,
    at,
)

from meshplan.catalog.hardware import chip_of, hardware_named
from meshplan.roofline.formulary import SYMBOLS
from meshplan.roofline.inputs import figures_of
from meshplan.roofline.sharding import SHARDINGS, moved
from meshplan.roofline.sustained import sustained_factors
from meshplan.roofline.symbols import TP
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Workload

EXPECTED = json.loads(Path(__file__).with_name("worked_values.json").read_text())


def of(keys, *presets, **changes):
    scope = at(*presets, **changes)
    return [scope[SYMBOLS[key]] for key in keys.split()]


def one(key, *presets, **changes):
    return of(key, *presets, **changes)[0]


def in_gb(values):
    return [value / 1e9 for value in values]


def host_network():
    figures = figures_of(chip_of(Cluster(hardware="tpu-v5p", chips=4, scale_out_gbit_per_chip=200 / 4)))
    return [figures["network_bandwidth"], figures["domain"] / 4, one("pods_min_tokens_per_slice", figures)]


def expert_traffic():
    wide = {"ep": 64, "batch_tokens": 1e6}
    # The companion page's local term is what one domain would carry if it had all the tokens.
    all_in_one_domain = one("ep_inside", DEEPSEEK, H800, wide, ep=8)
    return [
        *of("ep_math ep_across", DEEPSEEK, H800, wide),
        all_in_one_domain,
        one("ep_inside", DEEPSEEK, H800, wide),
    ]


def deepseek_batches():
    first, final = (Workload(seq_len=4096, global_batch=each).tokens for each in (3072, 15360))
    return [
        first,
        final,
        *of("tokens_per_chip chips sparsity", DEEPSEEK, batch_tokens=final, dp=64 * 2, tp=16),
    ]


def backward_tp_bytes():
    steps, scope = SHARDINGS["fsdp_tp"].backward, at(batch_tokens=512, hidden=1)
    return [scope[moved(steps, over=TP, regather=again)] for again in (False, True)]


def state_of_7b():
    at_10, at_12, at_16 = ({"params": 7e9, "bytes_per_param": each} for each in (10, 12, 16))
    gradients = one("state_bytes", at_12) - one("state_bytes", at_10)
    sharded = one("pipelined_state_bytes", at_12, dp=8, tp=1, pp=1)
    weights, adam = of("weight_bytes optimizer_bytes", at_10)
    return in_gb([weights, gradients, adam, one("state_bytes", at_12), sharded, one("state_bytes", at_16)])


def megatron_turing():
    common = {
        "model": {"layers": 105, "hidden": 20480, "ffn": 81920, "heads": 128, "vocab": 51200},
        "workload": {"seq_len": 2048, "global_batch": 1920},
        "layout": {"tp": 8, "pp": 35},
    }
    clusters = ({"hardware": "a100-80gb", "chips": 8 * servers} for servers in (280, 350, 420, 560))
    return [
        one("chips", dp=35, tp=8),
        *(Job.parse(common | {"cluster": each}).layout.dp for each in clusters),
    ]


THREE_AXES, POD = {"dp_axes": 3}, {"dp": 8960, "tp": 1}
NODE = {"array_bytes": 1e9, "members": 8}
ROUNDED_70B = {"ffn": 30720, "batch_tokens": 1e6}
THIRTEEN_B = LLAMA_13B | {"params": 13015449600, "active_params": 13015449600, "batch_tokens": 3e6}

ROWS = {
    1: lambda: of("mlp_params params"),
    2: lambda: [round(100 * (one("params", model) / total - 1), 1) for _, total, model in PUBLISHED],
    3: lambda: [one("active_width", model) for model in (*(each[2] for each in PUBLISHED[3:]), KIMI_K3)],
    4: lambda: [
        *of("alpha dp_min_tokens_per_chip dp_min_batch", THREE_AXES, POD),
        one("alpha", peak_flops=9.18e14),
    ],
    5: lambda: of("dp_max_params"),
    6: lambda: [one("alpha_hbm", V5E, hbm_bandwidth=8.2e11), one("alpha_hbm", hbm_bandwidth=2.8e12)],
    7: lambda: of("dp_math dp_comms"),
    8: lambda: of("tp_math tp_comms"),
    9: lambda: of("fsdp_tp_math weights_time activations_time dp_opt"),
    10: lambda: of("dp_bytes fsdp_bytes"),
    11: lambda: of("dp_max_chips dp_max_domains", THREE_AXES, batch_tokens=40e6),
    12: lambda: of(
        "run_flops dp_max_chips dp_max_domains fsdp_fewest_days",
        THREE_AXES,
        {"active_params": 70e9, "tokens": 15e12, "batch_tokens": 16e6, "mfu": 0.5},
    ),
    13: lambda: [one("tp_max"), one("tp_max", ffn=24576), one("tp_min_ffn")],
    14: lambda: of("dp_opt", dp=8, batch_tokens=48000, ffn=32768),
    15: lambda: [
        *(one("optimum_min_tokens_per_chip", ffn=ffn) for ffn in (32768, 30000, 13824)),
        one("dp_min_tokens_per_chip", THREE_AXES) / one("optimum_min_tokens_per_chip", ffn=32768),
    ],
    16: lambda: [
        *(one("optimum_min_batch", ffn=ffn) for ffn in (32768, 30000, 28672)),
        one("dp_opt", batch_tokens=4e5, ffn=30000),
    ],
    17: lambda: [
        one("tp_max", ffn=30000),
        one("dp_max_chips", THREE_AXES),
        one("optimum_max_chips", ffn=30000),
    ],
    18: lambda: [
        one("fsdp_tp_ratio", ROUNDED_70B, dp=1024),
        *of("fsdp_tp_ratio optimum_ratio", ROUNDED_70B, dp=512, tp=16),
    ],
    19: lambda: of("slice_tokens tokens_per_chip fsdp_tp_ratio", dp=2240, ffn=30720),
    20: host_network,
    21: lambda: of("slices pods_math pods_comms", dp=1250),
    22: lambda: [
        *of("alpha alpha_across dp_min_batch", H100, dp=16384),
        one("dp_min_tokens_per_chip", H100, experts=128, active_experts=4),
    ],
    23: lambda: [one("dp_ridge", chip) for chip in (B200, GB200, GB300)],
    24: lambda: [
        *(one("domain_egress", chip) for chip in (H100, GB200, GB300)),
        figures_of(hardware_named("gb300"))["peak_flops"],
        one("link", H100, sustained=True, link_factor=370 / 450) / one("link", H100),
    ],
    25: lambda: [
        one("alpha", H800),
        one("alpha", H800, sustained_factors(hardware_named("h800")), sustained=True),
    ],
    26: lambda: of("dp_ring_floor_across dp_ring_floor", H100, dp=16),
    27: lambda: of("tp_max_inside tp_max tp_max_two_domains tp_max_ring", H100),
    28: lambda: of("fsdp_tp_math fsdp_inside fsdp_across activations_time", H100),
    29: lambda: [
        *of("all_gather all_to_all", H100, NODE),
        one("ragged_all_to_all", H100, NODE, active_experts=4) / (7 / 8),
    ],
    30: lambda: [one("random_targets_share", NODE, active_experts=picks) for picks in (4, 8)],
    31: deepseek_batches,
    32: expert_traffic,
    33: lambda: of("ep_wide_min_ffn", H100),
    34: lambda: of("chips tokens_per_chip", dp=16 * 128, batch_tokens=16e6),
    35: lambda: [one("bubble", pp=pp, microbatches=m) for pp, m in ((4, 1), (4, 8), (16, 64))],
    36: lambda: [
        one("deferred_slots"),
        one("deferred_slots", pp=16, microbatches=64),
        one("deferred_bubble"),
    ],
    37: lambda: of("pp_comms pp_math"),
    38: lambda: of("gated_params attention_params vocab_params counted_params", LLAMA_13B),
    39: lambda: [
        *of("state_bytes activation_bytes", THIRTEEN_B, batch_tokens=16e6),
        *of("activation_bytes total_bytes", THIRTEEN_B),
        one("fsdp_tp_bytes", THIRTEEN_B),
    ],
    40: lambda: [
        one("cluster_hbm"),
        one("tokens_per_replica", THIRTEEN_B, dp=32768),
        one("dp_min_batch", THREE_AXES, dp=4096),
        one("tokens_per_chip", THIRTEEN_B),
    ],
    41: lambda: of("dp_opt step_at_mfu", THIRTEEN_B),
    42: backward_tp_bytes,
    43: lambda: [
        sum(of(f"{key}_forward_bytes {key}_backward_bytes", hidden=1, ffn=1)) for key in ("dp", "fsdp")
    ],
    44: state_of_7b,
    45: lambda: in_gb(one("state_bytes", params=70e9, bytes_per_param=each) for each in (10, 12, 16)),
    54: megatron_turing,
    55: lambda: in_gb(of("dp_sent_bytes tp_sent_bytes", params=70e9, dp=8, pp=1, batch_tokens=8 * 8 * 4096)),
}


@pytest.mark.parametrize("row", EXPECTED)
def test_worked_value(row):
    assert ROWS[int(row)]() == pytest.approx(EXPECTED[row], rel=1e-6)


def test_no_worked_value_is_missing_or_miscopied(shared):
    rows = json.loads((shared / "roofline_values.json").read_text())
    on_scaling_laws = range(46, 54)
    published = {str(row["id"]): row["values"] for row in rows if row["id"] not in on_scaling_laws}
    assert published.keys() == EXPECTED.keys()
    for row, values in published.items():
        assert EXPECTED[row] == pytest.approx(values, rel=1e-7)


def test_suggested_splits_are_those_of_the_examples():
    assert of("dp_best tp_best", dp=8, batch_tokens=48000, ffn=32768) == [16, 4]
    assert of("dp_best tp_best", batch_tokens=4e5, ffn=30000) == [256, 16]
    assert of("dp_best tp_best", THIRTEEN_B) == [1024, 4]
