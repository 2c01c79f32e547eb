"""Random configs of every family, against the model that transformers builds on the meta device."""

import copy
import json
import os
import random

import pytest

from meshplan.readers.families import READERS
from meshplan.readers.models import model_from_config

pytestmark = pytest.mark.peers

CONFIGS_PER_FAMILY = int(os.environ.get("MESHPLAN_PEER_CONFIGS", "12"))

SWITCH_KEYS = """
tie_word_embeddings attention_bias mlp_bias qkv_bias use_bias use_qk_norm bias enable_bias
use_sliding_window new_decoder_architecture multi_query parallel_attn do_layer_norm_before use_conv_bias
_remove_final_layer_norm layer_norm_elementwise_affine attention_k_eq_v enable_moe_block use_double_wide_mlp
"""
WIDTH_KEYS = """
intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim n_inner
intermediate_size_mlp dense_intermediate_size shared_intermediate_size ffn_hidden_size kv_lora_rank
moe_shared_expert_intermediate_size q_lora_rank o_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim
index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim ssm_state_size
word_embed_proj_dim moe_latent_size global_head_dim swa_head_dim d_rel rel_extent sliding_window
sliding_window_size attention_chunk_size n_positions max_position_embeddings
"""
SMALL_KEYS = """
num_experts_per_tok linear_conv_kernel_dim conv_kernel conv_kernel_size hc_mult index_n_heads
full_attention_interval sliding_window_pattern no_rope_layer_interval index_topk_freq linear_num_heads
compress_rate_csa compress_rate_hca
"""

# Values for each key, which is drawn only where the family's class has it or EXTRA_KEYS names it.
CHOICES = {
    **dict.fromkeys(SWITCH_KEYS.split(), (True, False)),
    **dict.fromkeys(WIDTH_KEYS.split(), (24, 40, 56, 88)),
    **dict.fromkeys(SMALL_KEYS.split(), (2, 3, 4)),
    **dict.fromkeys(("first_k_dense_replace", "max_window_layers", "dense_mlp_idx"), (0, 1, 2, 9)),
    **dict.fromkeys(("decoder_sparse_step", "interleave_moe_layer_step", "n_shared_experts"), (1, 2, 3)),
    **dict.fromkeys(("num_ln_in_parallel_attn", "num_global_key_value_heads", "num_kv_heads"), (1, 2)),
    **dict.fromkeys(("linear_num_key_heads", "n_groups", "o_groups", "swa_num_key_value_heads"), (2, 4)),
    **dict.fromkeys(("linear_num_value_heads", "mamba_num_heads", "swa_num_attention_heads"), (16, 32)),
    "vocab_size": [300_001, 310_000],
    "vocab_size_per_layer_input": [1000],
    "hidden_size_per_layer_input": [0, 16],
    "num_key_value_heads": [1, 2, 8],
    "head_dim": [16, 48],
    "mlp_only_layers": [[], [0], [1, 3]],
    "moe_layers": [[0], [1, 3]],
    "local_layer_ids": [[0], [1, 2, 3]],
    "index_skip_topk_offset": [1, 3],
}
EXTRA_KEYS = {
    "deepseek_v4": ("compress_rate_csa", "compress_rate_hca"),
    "gemma3_text": ("sliding_window_pattern",),
    "gemma4_text": ("global_head_dim", "num_global_key_value_heads"),
    "glm_moe_dsa": ("index_topk_freq", "index_skip_topk_offset"),
    "inkling_text": ("dense_mlp_idx", "dense_intermediate_size"),
    "kimi_linear": ("first_k_dense_replace",),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), ("full_attention_interval",)),
    **dict.fromkeys(("qwen2", "qwen3_moe", "glm4_moe", "olmo2", "phi3", "granite"), ("head_dim",)),
}
OWN_NAMES = {
    "gpt2": ("n_layer", "n_embd", "n_head"),
    "bloom": ("n_layer", "hidden_size", "n_head"),
    "mpt": ("n_layers", "d_model", "n_heads"),
}
FIXED = {
    # transformers cannot build these families without these keys.
    "deepseek_v2": {"num_experts_per_tok": 3},
    "gemma4_text": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
    # It ignores these keys, which meshplan honours or refuses.
    "deepseek_v4": {"num_key_value_heads": 1, "n_shared_experts": 1},
    "kimi_linear": {"tie_word_embeddings": False},
    "nemotron_h": {"tie_word_embeddings": False},
}
NULLABLE = {"q_lora_rank": ("deepseek_v2", "deepseek_v3"), "sliding_window": ("mistral", "mixtral", "phi3")}


def random_config(family, fields, rng):
    layers, hidden, heads = OWN_NAMES.get(family, ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    config = {layers: rng.randint(4, 8), hidden: rng.choice([256, 384]), heads: 32}
    for key in sorted(CHOICES.keys() & {*fields, *EXTRA_KEYS.get(family, ())}):
        if rng.random() < 0.7:  # the rest test the class's defaults
            config[key] = rng.choice([*CHOICES[key]] + [None] * (family in NULLABLE.get(key, ())))
    for key in sorted({"num_experts", "num_local_experts", "n_routed_experts"} & fields):
        if rng.random() < 0.7:
            config[key] = rng.choice([16, 24])
    config |= FIXED.get(family, {})
    if family == "deepseek_v4" and rng.random() < 0.5:
        config["compress_ratios"] = rng.choices([0, 4, 128], k=config[layers] + 1)
    if family == "gemma4_text" and rng.random() < 0.5:
        kinds = ["sliding_attention", "full_attention"] * 4
        config |= {"layer_types": kinds[: config[layers]], "num_kv_shared_layers": 2}
    if family == "minimax_m3_vl_text":
        config["moe_layer_freq"] = rng.choices([0, 1], k=config[layers])
        config["sparse_attention_config"] = {"sparse_attention_freq": rng.choices([0, 1], k=config[layers])}
    if family == "nemotron_h":
        config["hybrid_override_pattern"] = "".join(rng.choices("M*-E", k=config[layers]))
    return config


def build(config):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def window_layers(built):
    """None where transformers chooses the windows as it runs, so that the built model does not show them."""
    kinds = getattr(built.config, "layer_types", None)
    if not kinds or built.config.model_type == "deepseek_v4":
        return None
    if not (getattr(built.config, "sliding_window", 0) or getattr(built.config, "attention_chunk_size", 0)):
        return []
    return [index for index, kind in enumerate(kinds) if "sliding" in kind or "chunked" in kind]


@pytest.mark.parametrize("family", sorted(READERS))
def test_counts_match_transformers(family):
    from transformers import CONFIG_MAPPING

    config_class, rng = CONFIG_MAPPING[family], random.Random(family)
    for _ in range(CONFIGS_PER_FAMILY):
        values = random_config(family, set(config_class.__dataclass_fields__), rng)
        built = build(config_class(**copy.deepcopy(values)))
        params = sum(weight.numel() for weight in built.parameters())
        routed = sum(weight.numel() for name, weight in built.named_parameters() if ".experts." in name)
        saved_again = json.loads(built.config.to_json_string())
        for config in (values | {"model_type": family}, saved_again):
            model = model_from_config(config, family)
            assert model.params == params, config
            idle = routed - routed * model.moe.top_k // model.moe.experts if model.moe else 0
            assert model.active_params == params - idle, config
            if (windows := window_layers(built)) is not None:
                assert [index for index, kind in enumerate(model.mixer_pattern) if kind == "W"] == windows, (
                    config
                )
