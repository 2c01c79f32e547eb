"""Inkling: relative positions, short convolutions, and window layers with heads of their own."""

from meshplan.readers.families.common import (
    Sizes,
    decoder,
    each_layer,
    every,
    listed_experts,
    routed,
    windowed,
)
from meshplan.readers.families.config import Config, Draft, Reader


def inkling(config: Config) -> Draft:
    for key in ("use_sconv", "use_embed_norm", "use_global_scale", "shared_expert_sink"):
        config.only(key, True)
    for key in ("q_bias", "o_bias"):
        config.only(key, False)
    # As published, intermediate_size is the experts' width. Saved again by transformers, it is the dense one.
    published = "dense_intermediate_size" in config
    draft = decoder(
        config,
        Sizes(66, 6144, 24576, 64, 8, 128, 201024),
        *("head_qk_norm", "embedding_norm", "ffn_scale"),
        ffn=("dense_intermediate_size", "intermediate_size"),
    )
    draft = windowed(
        draft, config.count(("sliding_window", "sliding_window_size"), 512), _mixers(config, draft)
    )
    width = (
        config.count("intermediate_size", 24576) if published else config.count("moe_intermediate_size", 3072)
    )
    experts = config.count(("num_local_experts", "n_routed_experts"), 256)
    shared, pattern = (
        config.count("n_shared_experts", 2, least=0),
        listed_experts(config, draft, "dense_mlp_idx", 0),
    )
    draft = routed(draft, experts, config.count("num_experts_per_tok", 6), width, shared * width, pattern)
    draft["moe"]["scored_shared"] = shared or None
    draft["traits"].append("dense_mtp")
    return draft | {
        "mtp_layers": config.count("num_mtp_layers", 0, least=0),
        "short_conv": config.count(("sconv_kernel_size", "conv_kernel_size"), 4),
        "relative": {"dim": config.count("d_rel", 16), "reach": config.count("rel_extent", 1024)},
        "window_attention": {
            "heads": config.count("swa_num_attention_heads", 64),
            "kv_heads": config.count("swa_num_key_value_heads", 16),
            "head_dim": config.count("swa_head_dim", 128),
        },
    }


def _mixers(config: Config, draft: Draft) -> str:
    listed = config.letters("layer_types", {"hybrid": "A", "hybrid_sliding": "W"}, draft["layers"])
    local = config.indices("local_layer_ids")
    if listed or local is None:
        return listed or every(draft, 6, "A", "W")
    return each_layer(draft, lambda index: "AW"[index in local])


READERS: dict[str, Reader] = {"inkling_text": inkling}
