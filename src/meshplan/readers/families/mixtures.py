"""Mixtral, and the other families that put experts behind ordinary attention."""

from functools import partial

from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes
from meshplan.readers.families.features import (
    ATTENTION_BIAS,
    MLP_BIAS,
    MTP,
    Experts,
    Flag,
    Mixers,
    Number,
    Numbers,
    Window,
)
from meshplan.readers.families.layer_rules import After, At, ByIndex, Every, Listed, Rule, listed_experts
from meshplan.readers.families.llama import ERNIE_BIAS, EXAONE, FOURTH_FULL, LLAMA, MISTRAL

LOCAL_EXPERTS = ("num_experts", "num_local_experts")
ROUTED_EXPERTS = ("num_local_experts", "n_routed_experts")
_Local = partial(Experts, count_key=LOCAL_EXPERTS)
_FIRST_DENSE = listed_experts(After("DE", 1))
_CHUNKED_WITH_ROPE = Listed(
    {0: "A", 1: "W"},
    Every("WA", 4, ("no_rope_layer_interval", "nope_layer_interval")),
    "no_rope_layers",
    spare=True,
)


class _ErnieLayers(Rule):
    def read(self, config: Config, layers: int) -> str:
        first, last = config.count("moe_layer_start_index", 1, least=0), layers - 1
        if config.get("moe_layer_end_index") != -1:
            last = config.count("moe_layer_end_index", last, least=0)
        pattern = Every("DE", 1, "moe_layer_interval").read(config, layers)
        return "".join(letter if first <= index <= last else "D" for index, letter in enumerate(pattern))


def _alike_in_all_layers(config: Config) -> Config:
    """Hunyuan may list these for each layer."""
    for key in ("num_experts", "moe_topk"):
        if isinstance(values := config.get(key), list):
            if not values or any(value != values[0] for value in values):
                raise config.refusal(key, "meshplan counts this family only with one value for all layers.")
            config = config.changed(**{key: values[0]})
    return config


def _llama4_shared_expert(config: Config, draft: Draft) -> None:
    if moe := draft.get("moe"):
        moe["shared_ffn"] = moe["expert_ffn"]


def _hy_shared_expert(config: Config, draft: Draft) -> None:
    """With no shared experts, transformers builds one of the dense width."""
    if moe := draft.get("moe"):
        moe["shared_ffn"] = moe["shared_ffn"] or draft["ffn"]


def _mimo_window(config: Config, draft: Draft) -> None:
    if "sliding_window_size" in config:  # which does not count the query itself
        draft["window"] = config.count("sliding_window_size") + 1
    draft["window_attention"] = {
        "heads": draft["heads"],
        "kv_heads": 2 * draft["kv_heads"],
        "head_dim": draft["head_dim"],
    }


FAMILIES = {
    "afmoe": Family(
        Sizes(32, 2048, 6144, 16, None, 128, 200192),
        *("head_qk_norm", "post_norms", "gate_projection", "router_bias"),
        ATTENTION_BIAS,
        Window(1024, Every("WA", 4, "global_attn_every_n_layers")),
        Experts(64, 6, 1408, 2, After("DE", 1, "num_dense_layers")),
    ),
    "dbrx": Family(
        Sizes(24, 2048, 3584, 16, 1, None, 32000),
        Experts(4, 1, count_key="ffn_config.moe_num_experts", top_k_key="ffn_config.moe_top_k"),
        names=Names(
            ("num_hidden_layers", "n_layers"),
            ("hidden_size", "d_model"),
            "ffn_config.ffn_hidden_size",
            ("num_attention_heads", "n_heads"),
            "attn_config.kv_n_heads",
            head_dim=(),
        ),
    ),
    "dots1": Family(
        Sizes(62, 4608, 10944, 32, 32, None, 152064),
        "head_qk_norm",
        ATTENTION_BIAS,
        Window(4096, After("AW", 62, "max_window_layers")),
        Experts(
            None,
            None,
            1408,
            0,
            After("DE", 0, "first_k_dense_replace"),
            count_key=ROUTED_EXPERTS,
            shared_key="n_shared_experts",
        ),
    ),
    "ernie4_5_moe": Family(
        Sizes(28, 2560, 12288, 20, 4, None, 103424),
        "router_bias",
        ERNIE_BIAS,
        Flag("use_bias", "head_bias"),
        MTP,
        Experts(
            64,
            6,
            1536,
            2,
            _ErnieLayers(),
            count_key=("num_experts", "moe_num_experts"),
            top_k_key=("num_experts_per_tok", "moe_k"),
            shared_key="moe_num_shared_experts",
        ),
        tied=True,
    ),
    "exaone_moe": Family(
        EXAONE,
        "head_qk_norm",
        FOURTH_FULL,
        MTP,
        Experts(64, 8, 1024, 1, listed_experts(After("DE", 1, "first_k_dense_replace"))),
    ),
    "gpt_oss": Family(
        Sizes(36, 2880, 2880, 64, 8, 64, 201088),
        *("sinks", "router_bias", "expert_bias"),
        Flag("attention_bias", "qkv_bias", "out_bias", default=True),
        Window(128, Every("WA", 2)),
        _Local(128, 4),
    ),
    "granitemoe": Family(LLAMA, ATTENTION_BIAS, _Local(8, 2)),
    "granitemoeshared": Family(
        LLAMA, ATTENTION_BIAS, _Local(8, 2, shared_width=0, shared_key="shared_intermediate_size")
    ),
    "hunyuan_v1_moe": Family(
        LLAMA._replace(vocab=290943),
        "head_qk_norm",
        ATTENTION_BIAS,
        Experts(1, 1, beside_dense=True, top_k_key=("num_experts_per_tok", "moe_topk")),
        prepare=_alike_in_all_layers,
    ),
    "hy_v3": Family(
        Sizes(80, 4096, 13312, 64, 8, 128, 120832),
        "head_qk_norm",
        ATTENTION_BIAS,
        MLP_BIAS,
        MTP,
        Experts(192, 8, 1536, 1, _FIRST_DENSE),
        _hy_shared_expert,
    ),
    "llama4_text": Family(
        Sizes(48, 5120, 16384, 40, 8, 128, 202048),
        "chunked_window",
        ATTENTION_BIAS,
        Numbers(window=Number("attention_chunk_size", 8192, off=True)),
        Mixers(Listed({"full_attention": "A", "chunked_attention": "W"}, _CHUNKED_WITH_ROPE)),
        Experts(
            16,
            1,
            8192,
            layers=At("DE", "moe_layers", Every("DE", 1, "interleave_moe_layer_step")),
            count_key="num_local_experts",
            width_key="intermediate_size",
        ),
        _llama4_shared_expert,
        names=Names(ffn="intermediate_size_mlp"),
    ),
    "mimo_v2_flash": Family(
        Sizes(48, 4096, 16384, 64, 4, 192, 152576),
        "window_sinks",
        Flag("attention_bias", "qkv_bias"),
        Numbers(value_dim=Number("v_head_dim", 128)),
        Window(129, ByIndex(lambda config, index: "W" if index and (index + 1) % 6 else "A")),
        _mimo_window,
        Experts(256, 8, 2048, layers=_FIRST_DENSE, count_key=ROUTED_EXPERTS),
    ),
    "mixtral": Family(MISTRAL, Window(None), _Local(8, 2)),
    "olmoe": Family(
        Sizes(16, 2048, 2048, 16, None, None, 50304), "full_qk_norm", ATTENTION_BIAS, Experts(64, 8)
    ),
    "phimoe": Family(
        Sizes(32, 4096, 6400, 32, 8, None, 32064),
        "norm_bias",
        ATTENTION_BIAS,
        Flag("lm_head_bias", "head_bias"),
        Window(None),
        _Local(16, 2),
    ),
}
