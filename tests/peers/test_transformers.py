"""Random configs of every family, against the model that transformers builds on the meta device."""

import copy
import json
import os
import random

import pytest

from meshplan.catalog.models import model_named
from meshplan.readers.families import FAMILIES, WRAPPERS
from meshplan.readers.hf_config import to_hf_config
from meshplan.readers.models import model_from_config

pytestmark = pytest.mark.peers

CONFIGS_PER_FAMILY = int(os.environ.get("MESHPLAN_PEER_CONFIGS", "12"))

SWITCH_KEYS = """
tie_word_embeddings attention_bias mlp_bias qkv_bias use_bias use_qk_norm bias enable_bias
use_sliding_window new_decoder_architecture multi_query parallel_attn do_layer_norm_before use_conv_bias
_remove_final_layer_norm layer_norm_elementwise_affine attention_k_eq_v enable_moe_block use_double_wide_mlp
qk_layernorm lm_head_bias attention_out_bias use_qkv_bias use_parallel_residual mamba_conv_bias
mamba_rms_norm projectors_bias conv_bias block_auto_adjust_ff_dim use_sandwich_norm use_attention_gate
router_bias use_expert_bias mamba_proj_bias
"""
WIDTH_KEYS = """
intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim n_inner
intermediate_size_mlp dense_intermediate_size shared_intermediate_size ffn_hidden_size kv_lora_rank
moe_shared_expert_intermediate_size q_lora_rank o_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim
index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim ssm_state_size
word_embed_proj_dim moe_latent_size global_head_dim swa_head_dim d_rel rel_extent sliding_window
sliding_window_size attention_chunk_size n_positions max_position_embeddings
mamba_d_state state_size mamba_dt_rank block_multiple_of expert_ffn_hidden_size zero_expert_num hc_lowrank
unpadded_vocab_size block_ff_dim
"""
SMALL_KEYS = """
num_experts_per_tok linear_conv_kernel_dim conv_kernel conv_kernel_size hc_mult index_n_heads
full_attention_interval sliding_window_pattern no_rope_layer_interval index_topk_freq linear_num_heads
compress_rate_csa compress_rate_hca moe_k moe_topk global_attn_every_n_layers mamba_d_conv conv_L_cache
hc_count indexer_n_heads ple_conv_kernel_size n_layers_per_attn_res_block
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
    **dict.fromkeys(("num_shared_experts", "moe_num_shared_experts"), (0, 1, 2)),
    "moe_layer_interval": [1, 2, 3],
    **dict.fromkeys(("num_dense_layers", "moe_layer_start_index"), (0, 1, 2, 9)),
    **dict.fromkeys(("attn_layer_indices", "full_attn_idxs"), ([], [0], [1, 3])),
    **dict.fromkeys(("mamba_n_groups", "mamba_expand", "indexer_compress_ratio"), (1, 2, 4)),
    **dict.fromkeys(("ngram_size", "expert_layer_period"), (2, 3)),
    "mamba_n_heads": [16, 32],
    "mamba_d_ssm": [None, 256],
    "moe_num_experts": [16, 24],
    "moe_layer_end_index": [-1, 0, 2],
    "expert_layer_offset": [0, 1],
    "attn_layer_period": [5, 6],
    "attn_layer_offset": [0, 3],
    "block_ffn_dim_multiplier": [1.0, 1.3],
    "indexer_head_dim": [256, 320],
    "indexer_budget": [64, 128],
    "heads_per_ngram": [2, 4],
    "ple_embed_dim": [64, 128],
    "ngram_vocab_size_base": [100, 1009],
    "make_ngram_vocab_size_divisible_by": [1, 64],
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
    "gemma4_unified_text": ("global_head_dim", "num_global_key_value_heads"),
    "cohere2": ("sliding_window_pattern",),
    "lfm2": ("block_ff_dim",),
    "longcat_flash": ("router_bias",),
    "mimo_v2_flash": ("sliding_window_size",),
    **dict.fromkeys(("cohere", "phimoe", "exaone4", "apertus", "jamba", "bamba", "dots1"), ("head_dim",)),
    "kimi_linear": ("first_k_dense_replace",),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), ("full_attention_interval",)),
    **dict.fromkeys(("qwen2", "qwen3_moe", "glm4_moe", "olmo2", "phi3", "granite"), ("head_dim",)),
}
OWN_NAMES = {
    "gpt2": ("n_layer", "n_embd", "n_head"),
    **dict.fromkeys(("gptj", "gpt_bigcode"), ("n_layer", "n_embd", "n_head")),
    "dbrx": ("n_layers", "d_model", "n_heads"),
    "longcat_flash": ("num_layers", "hidden_size", "num_attention_heads"),
    "mamba2": ("num_hidden_layers", "hidden_size", "num_heads"),
    "bloom": ("n_layer", "hidden_size", "n_head"),
    "mpt": ("n_layers", "d_model", "n_heads"),
}
FIXED = {
    # transformers cannot build these families without these keys.
    "deepseek_v2": {"num_experts_per_tok": 3},
    "gemma4_text": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24},
    "dbrx": {"tie_word_embeddings": False},
    "qwen4_moe_text": {"eos_token_id": 1},
    "dots1": {"n_routed_experts": 16, "num_experts_per_tok": 3, "n_shared_experts": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 8},
    "qwen4_exp_text": {
        **dict.fromkeys(("indexer_n_heads", "indexer_compress_ratio"), 2),
        **{"eos_token_id": 1, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 64},
    },
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
    # It ignores these keys, which meshplan honours or refuses.
    "deepseek_v4": {"num_key_value_heads": 1, "n_shared_experts": 1},
    **{name: {"tie_word_embeddings": False} for name in ("qwen3_vl_moe_text", "glm4v_moe_text")},
    "kimi_linear": {"tie_word_embeddings": False},
    "nemotron_h": {"tie_word_embeddings": False},
}
LAYER_TYPES = {
    "granitemoehybrid": "mamba attention",
    **dict.fromkeys(("lfm2", "lfm2_moe"), "conv full_attention"),
    **dict.fromkeys(("olmo_hybrid", "qwen4_text", "qwen4_moe_text"), "linear_attention full_attention"),
    **dict.fromkeys(("cohere2", "exaone4", "afmoe", "mimo_v2_flash"), "sliding_attention full_attention"),
    "lfm3": "conv sliding_attention full_attention",
    "inkling2_text": "hybrid hybrid_sliding",
}
MLP_LAYER_TYPES = ("exaone_moe", "hy_v3", "hy_v4", "mimo_v2_flash")
# transformers cannot build these with their default towers.
TOWERS = {
    "aya_vision": lambda text: {"model_type": "siglip_vision_model", "num_hidden_layers": 1},
    "inkling2": lambda text: {"text_hidden_size": text["hidden_size"]},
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
    if family.startswith("gemma4") and rng.random() < 0.5:
        kinds = ["sliding_attention", "full_attention"] * 4
        config |= {"layer_types": kinds[: config[layers]], "num_kv_shared_layers": 2}
    if family == "minimax_m3_vl_text":
        config["moe_layer_freq"] = rng.choices([0, 1], k=config[layers])
        config["sparse_attention_config"] = {"sparse_attention_freq": rng.choices([0, 1], k=config[layers])}
    if family == "nemotron_h":
        config["hybrid_override_pattern"] = "".join(rng.choices("M*-E", k=config[layers]))
    if family in LAYER_TYPES and (family == "lfm2_moe" or rng.random() < 0.7):
        kinds = LAYER_TYPES[family].split()
        config["layer_types"] = kinds + rng.choices(kinds, k=config[layers] - len(kinds))
    if family in MLP_LAYER_TYPES and rng.random() < 0.5:
        config["mlp_layer_types"] = rng.choices(["dense", "sparse"], k=config[layers])
    if family == "dbrx":
        config["attn_config"] = {"kv_n_heads": rng.choice([1, 8]), "rope_theta": 1e4}
        config["ffn_config"] = {"ffn_hidden_size": 40, "moe_num_experts": rng.choice([4, 8]), "moe_top_k": 2}
    if family == "internlm3":  # transformers takes both biases or neither, under either name
        drawn = config.pop("attention_bias", None), config.pop("mlp_bias", None)
        config |= dict.fromkeys(
            rng.choice([("qkv_bias", "bias"), ("attention_bias", "mlp_bias")]), any(drawn)
        )
    if family == "olmo_hybrid" and "linear_num_value_heads" in config:
        config.setdefault("linear_num_key_heads", 8)
    if family == "mamba2":
        config["expand"] = rng.choice([1, 2])
        config["head_dim"] = config["expand"] * config[hidden] // 32
    if family == "granitemoehybrid" and rng.random() < 0.3:
        config["num_local_experts"] = 0
    if "ple_layer_ids" in fields and "layer_types" not in config:
        config["ple_layer_ids"] = rng.choice([[], [2], [1, 3]])
    return config


def build(config):
    """The decoder and its head. One that transformers builds only behind a tower gets a head here."""
    import torch
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM

    with torch.device("meta"):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM.from_config(config)
        built = AutoModel.from_config(config)
        built.head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        return built


def count(built):
    return sum(weight.numel() for weight in built.parameters())


def built_from(values):
    from transformers import AutoConfig

    return build(AutoConfig.for_model(**copy.deepcopy(values)))


def window_layers(built):
    """None where transformers chooses the windows as it runs, so that the built model does not show them."""
    kinds = getattr(built.config, "layer_types", None)
    if not kinds or built.config.model_type == "deepseek_v4":
        return None
    if not (getattr(built.config, "sliding_window", 0) or getattr(built.config, "attention_chunk_size", 0)):
        return []
    return [index for index, kind in enumerate(kinds) if "sliding" in kind or "chunked" in kind]


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_counts_match_transformers(family):
    from transformers import CONFIG_MAPPING

    config_class, rng = CONFIG_MAPPING[family], random.Random(family)
    for _ in range(CONFIGS_PER_FAMILY):
        values = random_config(family, set(config_class.__dataclass_fields__), rng)
        built = build(config_class(**copy.deepcopy(values)))
        params = count(built)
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


@pytest.mark.parametrize("wrapper", sorted(WRAPPERS.keys() - {"kimi_k3"}))  # which transformers lacks
def test_a_multimodal_model_is_its_decoder_and_head(wrapper):
    import torch
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

    family, rng = WRAPPERS[wrapper], random.Random(wrapper)
    fields = set(CONFIG_MAPPING[family].__dataclass_fields__)
    for outer_tie, inner_tie in ((True, False), (False, True)):
        text = random_config(family, fields, rng) | {"model_type": family}
        values = {"model_type": wrapper, "text_config": text}
        if "tie_word_embeddings" in CONFIG_MAPPING[wrapper].__dataclass_fields__:
            values["tie_word_embeddings"], text["tie_word_embeddings"] = outer_tie, inner_tie
        if tower := TOWERS.get(wrapper):
            values["vision_config"] = tower(text)
        config = AutoConfig.for_model(**copy.deepcopy(values))
        with torch.device("meta"):
            built = AutoModelForImageTextToText.from_config(config)
        decoder = torch.nn.ModuleList([built.get_decoder(), built.get_output_embeddings()])
        for each in (values, json.loads(config.to_json_string())):
            assert model_from_config(each, wrapper).params == count(decoder), each


@pytest.mark.parametrize("name", ["llama-3-8b", "qwen3-8b", "mixtral-8x7b", "qwen3-30b-a3b"])
def test_a_written_config_builds_a_model_of_the_same_size(name):
    model = model_named(name)
    assert count(built_from(to_hf_config(model))) == model.params
