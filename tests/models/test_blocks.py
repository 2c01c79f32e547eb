"""FLOPs, activations and sharding of the blocks, against known values and brute force."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshplan.catalog.models import model_named, model_names
from meshplan.spec.blocks import keys_seen, keys_seen_in_chunks
from meshplan.spec.model import Model

TINY = {"layers": 2, "hidden": 8, "ffn": 16, "heads": 2, "vocab": 10}


def test_the_causal_mask_halves_attention():
    model = model_named("llama-2-7b")
    assert model.flops_per_token(8192) == pytest.approx(46.1e9, abs=0.05e9)
    assert model.flops_per_token(8192, causal=False) == pytest.approx(52.5e9, abs=0.05e9)


def test_windows_count_without_the_causal_mask_too():
    assert model_named("gpt-oss-120b").flops_per_token(4096, causal=False) == pytest.approx(
        34.5e9, abs=0.05e9
    )


def test_moe_flops_follow_top_k_width_and_shared_experts():
    def flops(**moe):
        shape = TINY | {"moe": {"experts": 8, "top_k": 2, "expert_ffn": 4} | moe}
        return Model.parse(shape).flops_per_token(16)

    per_unit_of_width = 6 * 2 * 3 * 8  # FLOPs a weight, layers, matrices, hidden
    assert flops(top_k=3) - flops() == per_unit_of_width * 4
    assert flops(expert_ffn=5) - flops() == per_unit_of_width * 2
    assert flops(shared_ffn=7) - flops() == per_unit_of_width * 7
    assert flops(experts=9) - flops() == 6 * 2 * 8  # only the router grows


def test_a_tiny_model_counted_weight_by_weight():
    model = Model.parse(TINY)
    matmuls = 2 * (4 * 8 * 8 + 3 * 8 * 16) + 10 * 8
    assert model.params == matmuls + 10 * 8 + 5 * 8
    assert model.flops_per_token(100, causal=False) == 6 * matmuls + 12 * 2 * 8 * 100  # PaLM's formula
    tied = Model.parse(TINY | {"tied": True})
    assert (tied.params, tied.flops_per_token(100)) == (model.params - 80, model.flops_per_token(100))


def test_multi_token_prediction_stands_beside_the_totals():
    plain, model = Model.parse(TINY), Model.parse(TINY | {"mtp_layers": 2})
    assert (model.params, model.flops_per_token(100)) == (plain.params, plain.flops_per_token(100))
    matmuls = 4 * 8 * 8 + 3 * 8 * 16 + 2 * 8 * 8
    assert model.mtp_params == 2 * (matmuls + 5 * 8)
    assert model.mtp_flops_per_token(100, causal=False) == 2 * (6 * (matmuls + 80) + 12 * 8 * 100)
    assert (plain.mtp_params, plain.mtp_blocks, plain.mtp_flops_per_token(100)) == (0, (), 0)


@given(st.integers(1, 60), st.integers(1, 80))
def test_keys_seen_counts_the_mask(seq_len, reach):
    """The closed forms are areas, so a cell that the mask's edge cuts counts as half."""
    pairs = [(query, key) for query in range(seq_len) for key in range(query + 1)]
    window = sum((q - k <= reach) * (0.5 if q - k in (0, reach) else 1) for q, k in pairs)
    chunks = sum((q // reach == k // reach) * (0.5 if q == k else 1) for q, k in pairs)
    assert keys_seen(seq_len, reach, causal=True) == pytest.approx(window / seq_len)
    assert keys_seen_in_chunks(seq_len, reach, causal=True) == pytest.approx(chunks / seq_len)


def test_sparse_attention_meets_top_k_keys_and_scores_all():
    sparse = {"heads": 3, "head_dim": 5, "top_k": 10}
    indexing, reusing = (
        block.mixer for block in Model.parse(TINY | {"mixers": "SR", "sparse": sparse}).blocks
    )
    assert reusing.mixing_flops(1000, causal=False) == 4 * 8 * 10
    assert indexing.mixing_flops(1000, causal=False) == 4 * 8 * 10 + 2 * 3 * 5 * 1000


def test_compressed_attention_meets_its_window_and_pooled_keys():
    window, _, sparse, heavy = (block.mixer for block in model_named("deepseek-v4-flash").blocks[:4])
    per_key, seq_len = 4 * 64 * 512, 65536
    assert window.mixing_flops(seq_len, causal=False) == per_key * 128
    assert heavy.mixing_flops(seq_len, causal=False) == per_key * (128 + seq_len / 128)
    assert sparse.mixing_flops(seq_len, causal=False) == per_key * (128 + 512) + 2 * 64 * 128 * seq_len / 4


@pytest.mark.parametrize("name", ["qwen3.5-27b", "kimi-k3", "nemotron-h-56b"])
def test_recurrent_mixers_do_not_grow_with_the_sequence(name):
    model = model_named(name)
    mixer = model.blocks[0].mixer
    assert mixer.mixing_flops(128) == mixer.mixing_flops(2**20) > 0
    assert mixer.core is None
    assert mixer.approximation in model.approximations


def test_latent_experts_send_the_narrow_vector():
    assert model_named("nemotron-3-ultra-550b-a55b").blocks[1].feed_forward.routing.width == 2048
    assert model_named("deepseek-v3").blocks[3].feed_forward.routing.width == 7168


@pytest.mark.parametrize("name", ["llama-3-70b", "mixtral-8x7b", "deepseek-v3", "gemma-3-1b"])
def test_ordinary_models_claim_no_approximation(name):
    assert model_named(name).approximations == ()


@pytest.mark.parametrize("name", model_names())
def test_every_preset_keeps_the_protocol(name):
    model = model_named(name)
    assert len(model.blocks) == model.layers == sum(layers for _, layers in model.block_counts)
    assert (model.input_tensors[0].name, model.output_tensors[-1].name) == ("embedding", "head")
    assert 0 < model.flops_per_token(1024) < model.flops_per_token(65536)
    assert model.flops_per_token(65536) < model.flops_per_token(65536, causal=False)
    for block, _ in model.block_counts:
        assert all(tensor.split == "replicated" for tensor in block.tensors if tensor.role == "norm")
        for part in block.parts:
            assert part.label
            assert part.extra_saved >= 0
            assert any(tensor.experts for tensor in part.tensors) == bool(part.routing)
            assert any(tensor.split == "row" for tensor in part.tensors)
