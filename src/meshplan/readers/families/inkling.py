"""Inkling: relative positions, short convolutions, and window layers with heads of their own."""

from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes, Step
from meshplan.readers.families.features import Experts, Mixers, Number, Numbers, Only
from meshplan.readers.families.layer_rules import After, At, Every, Listed, Rule, listed_experts
from meshplan.readers.families.mixtures import ROUTED_EXPERTS

_SIXTH_FULL = Every("WA", 6)


def _attention(window: int, heads: int, kv_heads: int, usual: Rule) -> tuple[Step, ...]:
    return (
        Mixers(Listed({"hybrid": "A", "hybrid_sliding": "W"}, usual)),
        Numbers(
            window=Number(("sliding_window", "sliding_window_size"), window),
            short_conv=Number(("sconv_kernel_size", "conv_kernel_size"), 4),
        ),
        Numbers("relative", dim=Number("d_rel", 16), reach=Number("rel_extent", 1024)),
        Numbers(
            "window_attention",
            heads=Number("swa_num_attention_heads", heads),
            kv_heads=Number("swa_num_key_value_heads", kv_heads),
            head_dim=Number("swa_head_dim", 128),
        ),
    )


def _as_saved_again(config: Config) -> Config:
    """As published, intermediate_size is the experts' width. Saved by transformers, it is the dense one."""
    if "dense_intermediate_size" not in config:
        return config
    return config.changed(moe_intermediate_size=config.count("intermediate_size", 24576))


def _scored_shared(config: Config, draft: Draft) -> None:
    if moe := draft.get("moe"):
        moe["scored_shared"] = moe["shared_ffn"] // moe["expert_ffn"] or None


FAMILIES = {
    "inkling_text": Family(
        Sizes(66, 6144, 24576, 64, 8, 128, 201024),
        *("head_qk_norm", "embedding_norm", "ffn_scale", "dense_mtp"),
        *(
            Only(key, True)
            for key in ("use_sconv", "use_embed_norm", "use_global_scale", "shared_expert_sink")
        ),
        *(Only("q_bias", False), Only("o_bias", False)),
        *_attention(512, 64, 16, At("AW", "local_layer_ids", _SIXTH_FULL)),
        Numbers(mtp_layers=Number("num_mtp_layers", 0, off=True)),
        Experts(
            256,
            6,
            3072,
            2,
            listed_experts(After("DE", 0, "dense_mlp_idx")),
            count_key=ROUTED_EXPERTS,
            shared_key="n_shared_experts",
        ),
        _scored_shared,
        names=Names(ffn=("dense_intermediate_size", "intermediate_size")),
        prepare=_as_saved_again,
    ),
    "inkling2_text": Family(
        Sizes(48, 4608, 2304, 48, 8, 128, 201024),
        "embedding_norm",
        *("gate_projection", "token_sinks", "query_scales", "dynamic_conv", "residual_queries"),
        *_attention(1024, 48, 8, _SIXTH_FULL),
        Numbers(head_vocab=Number("unpadded_vocab_size", 200058)),
        Experts(384, 8, count_key=ROUTED_EXPERTS),
        names=Names(ffn=("intermediate_size", "moe_intermediate_size"), tied=()),
    ),
}
