"""DeepSeek V2 to V4, and the GLM and Kimi families that grew from them."""

from typing import NamedTuple

from meshplan.readers.families.common import (
    Sizes,
    attention_bias,
    decoder,
    each_layer,
    listed_experts,
    mtp_layers,
    routed,
    when,
    windowed,
)
from meshplan.readers.families.config import Config, Draft, Reader
from meshplan.spec.shapes import Trait

_V3 = Sizes(61, 7168, 18432, 128, None, None, 129280)
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_TOP_K = ("num_experts_per_token", "num_experts_per_tok")


class _Experts(NamedTuple):
    """A family's defaults."""

    routed: int
    top_k: int | None
    width: int
    shared: int
    dense_layers: int


def _experts(config: Config, draft: Draft, usual: _Experts) -> Draft:
    pattern = listed_experts(config, draft, "first_k_dense_replace", usual.dense_layers)
    # The authors' code honours this key, and transformers ignores it.
    step = config.count("moe_layer_freq", 1)
    pattern = each_layer(draft, lambda index: "D" if index % step else pattern[index])
    draft["mtp_layers"] = mtp_layers(config)
    if "E" not in pattern:
        return draft
    width = config.count("moe_intermediate_size", usual.width)
    keys = ("num_shared_experts", "n_shared_experts")
    shared = config.count(keys, 0 if "n_shared_experts" in config.values else usual.shared, least=0)
    experts, top_k = config.count(_EXPERTS, usual.routed), config.count(_TOP_K, usual.top_k)
    return routed(draft, experts, top_k, width, shared * width, pattern)


def _latent(
    config: Config, sizes: Sizes, *traits: Trait, q_rank: int | None = 1536, nope: int = 128, v: int = 128
) -> Draft:
    draft = decoder(config, sizes, *attention_bias(config), *traits)
    del draft["head_dim"], draft["kv_heads"]  # they size nothing here
    return draft | {
        "mla": {
            "q_rank": config.optional("q_lora_rank", q_rank) or 0,
            "kv_rank": config.count("kv_lora_rank", 512),
            "nope_dim": config.count("qk_nope_head_dim", nope),
            "rope_dim": config.count("qk_rope_head_dim", 64, least=0),
            "v_dim": config.count("v_head_dim", v),
        }
    }


def _indexer(config: Config, heads: int, top_k: int) -> dict[str, int]:
    return {
        "heads": config.count("index_n_heads", heads),
        "head_dim": config.count("index_head_dim", 128),
        "top_k": config.count("index_topk", top_k),
    }


def deepseek_v2(config: Config) -> Draft:
    sizes = Sizes(32, 4096, 11008, 32, None, None, 102400)
    draft = _latent(config, sizes, *when(config, "mlp_bias", "ffn_bias"))
    return _experts(config, draft, _Experts(64, None, 1407, 2, 0))


def deepseek_v3(config: Config) -> Draft:
    return _experts(config, _latent(config, _V3), _Experts(256, 8, 2048, 1, 3))


def deepseek_v32(config: Config) -> Draft:
    draft = deepseek_v3(config)
    return draft | {"mixers": "S" * draft["layers"], "sparse": _indexer(config, 64, 2048)}


def deepseek_v4(config: Config) -> Draft:
    config.only("n_shared_experts", 1)
    sizes, bias = Sizes(43, 4096, 2048, 64, 1, 512, 129280), when(config, "mlp_bias", "ffn_bias")
    draft = decoder(config, sizes, *bias, ffn=("intermediate_size", "moe_intermediate_size"))
    layers, width, rates = draft["layers"], draft["ffn"], config.section("compress_rates")
    kinds = {
        "sliding_attention": "W",
        "compressed_sparse_attention": "C",
        "heavily_compressed_attention": "H",
    }
    mixers = (
        config.letters("layer_types", kinds, layers, spare=True)
        or config.letters("compress_ratios", {0: "W", 4: "C", 128: "H"}, layers, spare=True)
        or each_layer(draft, lambda index: "HC"[index > 1 and index % 2])
    )
    draft = windowed(draft, config.count("sliding_window", 128), mixers)
    return routed(draft, config.count(_EXPERTS, 256), config.count(_TOP_K, 6), width, width) | {
        "kv_heads": 1,
        "mtp_layers": mtp_layers(config),
        "residual_streams": config.count("hc_mult", 4),
        "sparse": _indexer(config, 64, 512),
        "compressed": {
            "q_rank": config.count("q_lora_rank", 1024),
            "out_rank": config.count("o_lora_rank", 1024),
            "out_groups": config.count("o_groups", 8),
            "sparse_rate": config.count("compress_rate_csa", rates.count("compressed_sparse_attention", 4)),
            "heavy_rate": config.count("compress_rate_hca", rates.count("heavily_compressed_attention", 128)),
        },
    }


def glm4_moe(config: Config) -> Draft:
    traits = *when(config, "attention_bias", "qkv_bias"), *when(config, "use_qk_norm", "head_qk_norm")
    draft = decoder(config, Sizes(46, 4096, 10944, 96, 8, None, 151552), *traits)
    return _experts(config, draft, _Experts(128, 8, 1408, 1, 1))


def glm4_moe_lite(config: Config) -> Draft:
    draft = _latent(config, Sizes(47, 2048, 10240, 20, None, None, 154880), q_rank=768, nope=192, v=256)
    return _experts(config, draft, _Experts(64, 4, 1536, 1, 1))


def glm_moe_dsa(config: Config) -> Draft:
    draft = _latent(config, Sizes(78, 6144, 12288, 64, None, None, 154880), q_rank=2048, nope=192, v=256)
    kinds = {"full": "S", "shared": "R", "F": "S", "S": "R"}
    step, offset = config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2, least=0)
    mixers = (
        config.letters("indexer_types", kinds, draft["layers"], spare=True)
        or config.letters("index_topk_pattern", kinds, draft["layers"], spare=True)
        or each_layer(draft, lambda index: "R" if max(index - offset + 1, 0) % step else "S")
    )
    draft |= {"mixers": mixers, "sparse": _indexer(config, 32, 2048)}
    return _experts(config, draft, _Experts(256, 8, 2048, 1, 3))


def kimi_linear(config: Config) -> Draft:
    """Kimi Linear, and Kimi K3, which adds latent experts, two gates and attention residuals."""
    traits = when(config, "mla_use_output_gate", "attention_gate")
    draft = _latent(config, Sizes(27, 2304, 9216, 32, None, None, 163840), *traits, q_rank=None)
    linear = config.section("linear_attn_config")
    heads = linear.count("num_heads", config.count("linear_num_heads", 32))
    width = linear.count("head_dim", config.count("linear_head_dim", 128))
    draft["linear_attention"] = {
        "kind": "kimi_delta_full_gate" if linear.flag("use_full_rank_gate") else "kimi_delta",
        "heads": heads,
        "head_dim": width,
        "key_heads": heads,
        "key_dim": width,
        "conv": linear.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim", 4)),
    }
    draft = _experts(config, draft | {"mixers": _kimi_mixers(config, draft)}, _Experts(256, 8, 1024, 1, 1))
    if "moe" in draft and (latent := config.optional("routed_expert_hidden_size")):
        draft["moe"]["latent"] = latent
        draft["traits"] += when(config, "latent_moe_use_norm", "latent_norm")
    if config.optional("attn_res_block_size"):
        draft["traits"].append("attention_residuals")
    return draft


def _kimi_mixers(config: Config, draft: Draft) -> str:
    listed = config.letters("layer_types", {"full_attention": "A", "linear_attention": "L"}, draft["layers"])
    section = config.section("linear_attn_config")
    full, linear = section.indices("full_attn_layers"), section.indices("kda_layers")
    if listed or full is None or linear is None:
        return listed or each_layer(draft, lambda index: "L" if index % 4 or not index else "A")
    if sorted([*full, *linear]) != list(range(1, draft["layers"] + 1)):
        raise section.refusal(
            "kda_layers", f"With full_attn_layers, it should list each of 1 to {draft['layers']} once."
        )
    return each_layer(draft, lambda index: "AL"[index + 1 in linear])


READERS: dict[str, Reader] = {
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "deepseek_v4": deepseek_v4,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "glm_moe_dsa": glm_moe_dsa,
    "kimi_linear": kimi_linear,
}
