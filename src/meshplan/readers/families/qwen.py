"""Qwen 2 to 3.5, dense, with experts, and with linear attention."""

from meshplan.readers.families.common import (
    Sizes,
    attention_bias,
    decoder,
    each_layer,
    every,
    listed_windows,
    mtp_layers,
    routed,
    when,
    windowed,
)
from meshplan.readers.families.config import Config, Draft, Reader

_DENSE = Sizes(32, 4096, 22016, 32, 32, None, 151936)
_MOE = Sizes(24, 2048, 5632, 16, 16, None, 151936)


def _window(config: Config) -> int | None:
    return config.optional("sliding_window", 4096) if config.flag("use_sliding_window") else None


def _late_windows(config: Config, draft: Draft) -> Draft:
    first = config.count("max_window_layers", 28, least=0)
    return listed_windows(config, draft, _window(config), each_layer(draft, lambda at: "AW"[at >= first]))


def _experts(
    config: Config,
    draft: Draft,
    experts: int,
    top_k: int,
    width: int,
    shared: int = 0,
    *,
    all_layers: bool = False,
) -> Draft:
    """The numbers are the family's defaults. One without a default shared width has no shared expert."""
    experts = config.count(("num_local_experts", "num_experts"), experts, least=0)
    if not experts:
        return draft
    step, dense = config.count("decoder_sparse_step", 1), config.indices("mlp_only_layers") or set()
    pattern = each_layer(draft, lambda index: "D" if index in dense or (index + 1) % step else "E")
    if shared:
        shared = config.count("shared_expert_intermediate_size", shared, least=0)
        draft["traits"].append("shared_expert_gate")
    top_k, width = config.count("num_experts_per_tok", top_k), config.count("moe_intermediate_size", width)
    return routed(draft, experts, top_k, width, shared, None if all_layers else pattern)


def qwen2(config: Config) -> Draft:
    return _late_windows(config, decoder(config, _DENSE, "qkv_bias"))


def qwen2_moe(config: Config) -> Draft:
    draft = decoder(config, _MOE, *when(config, "qkv_bias", "qkv_bias", default=True))
    end = config.count("max_window_layers", 28, least=0)
    usual = each_layer(draft, lambda index: "AW"[index % 2 == 0 and index < end])
    return _experts(config, listed_windows(config, draft, _window(config), usual), 60, 4, 1408, 5632)


def qwen3(config: Config) -> Draft:
    sizes = _DENSE._replace(head_dim=128)
    return _late_windows(config, decoder(config, sizes, *attention_bias(config), "head_qk_norm"))


def qwen3_moe(config: Config) -> Draft:
    sizes = Sizes(24, 2048, 6144, 32, 4, None, 151936)
    draft = decoder(config, sizes, *attention_bias(config), "head_qk_norm")
    return _experts(config, windowed(draft, _window(config)), 128, 8, 768)


def _hybrid(config: Config, sizes: Sizes) -> Draft:
    config.only("attn_output_gate", True)
    draft = decoder(config, sizes, *attention_bias(config), "head_qk_norm", "attention_gate")
    listed = config.letters("layer_types", {"full_attention": "A", "linear_attention": "L"}, draft["layers"])
    return draft | {
        "mixers": listed or every(draft, config.count("full_attention_interval", 4), "A", "L"),
        "mtp_layers": mtp_layers(config),
        "linear_attention": {
            "heads": config.count("linear_num_value_heads", 32),
            "head_dim": config.count("linear_value_head_dim", 128),
            "key_heads": config.count("linear_num_key_heads", 16),
            "key_dim": config.count("linear_key_head_dim", 128),
            "conv": config.count("linear_conv_kernel_dim", 4),
        },
    }


def qwen3_next(config: Config) -> Draft:
    return _experts(config, _hybrid(config, Sizes(48, 2048, 5632, 16, 2, 256, 151936)), 512, 10, 512, 512)


def qwen3_5(config: Config) -> Draft:
    return _hybrid(config, Sizes(32, 4096, 12288, 16, 4, 256, 248320))


def qwen3_5_moe(config: Config) -> Draft:
    draft = _hybrid(config, Sizes(40, 2048, None, 16, 2, 256, 248320))
    draft = _experts(config, draft, 256, 8, 512, 512, all_layers=True)
    del draft["ffn"]  # the family has no dense width
    return draft


READERS: dict[str, Reader] = {
    "qwen2": qwen2,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
}
