"""Layouts and recipes as a newcomer reads them."""

import pytest
from jobs import job

from meshplan.search.describe import key_text, layout_text, recipe_text


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"chips": 1}, "one chip, microbatch 1"),
        ({"zero": 0, "recompute": "full"}, "dp8, no sharding, microbatch 1, recompute all layers"),
        (
            {"chips": 32, "zero": 3, "shard": 8, "recompute_layers": 4, "cuda_graphs": "full"},
            "dp32, ZeRO-3 in groups of 8, microbatch 1, recompute 4 layers, full CUDA graphs",
        ),
        (
            {"tp": 2, "pp": 2, "vpp": 4, "first_stage_less": 1, "last_stage_less": 1, "sp": False},
            "dp2 tp2 pp2, ZeRO-1, microbatch 1, interleaved with 4 chunks a stage, "
            "end stages 1 layer lighter, no sequence parallelism",
        ),
        (
            {"pp": 8, "first_stage_less": -1, "last_stage_less": 2, "recompute": "selective"},
            "pp8, microbatch 1, 1f1b schedule, first stage 1 layer heavier, last stage 2 layers lighter, "
            "recompute attention",
        ),
    ],
)
def test_a_layout_explains_itself(keys, text):
    assert layout_text(job(**keys)) == text


def test_the_key_has_just_the_degrees_in_use():
    assert key_text([job(tp=2), job(pp=8)]).startswith(
        "Key: dp splits the batch, tp each matrix and pp the layers. MFU is"
    )
    assert key_text([job(chips=1)]).startswith("Key: MFU is")


def test_a_recipe_leaves_out_what_has_nothing_to_act_on():
    assert "ring cp exchange" in recipe_text(job(cp=2))
    assert "exchange" not in recipe_text(job())
    assert recipe_text(job()).endswith("Not used: fp8 weights, fp8 attention, CUDA graphs, offload.")
