"""Liquid's gated convolutions, and OLMo with linear attention."""

from meshplan.readers.families.config import LARGEST, Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes, Step
from meshplan.readers.families.features import ATTENTION_BIAS, Experts, Flag, Mixers, Number, Numbers
from meshplan.readers.families.layer_rules import (
    LAYER_TYPES,
    LINEAR_TYPES,
    After,
    At,
    ByIndex,
    Every,
    Listed,
    Rule,
    always,
)


def _adjusted_width(config: Config, draft: Draft) -> None:
    """LFM2 states the width of an ungated network, and derives its own as Llama's first code did."""
    if not config.flag("block_auto_adjust_ff_dim", True):
        return
    draft["ffn"] = 2 * draft["ffn"] // 3
    factor = config.values.get("block_ffn_dim_multiplier", 1.0)
    if factor is None:
        return
    if type(factor) not in (int, float) or not 0 < factor < LARGEST:
        raise config.refusal("block_ffn_dim_multiplier", "Use a positive number, such as 1.0.")
    multiple = config.count("block_multiple_of", 256)
    draft["ffn"] = -(-int(factor * draft["ffn"]) // multiple) * multiple


class _OlmoLayers(Rule):
    def read(self, config: Config, layers: int) -> str:
        return Every("LA", min(4, layers)).read(config, layers)


def _convolutions(length: int, usual: Rule) -> tuple[Step, ...]:
    mixers = Mixers(Listed(LAYER_TYPES | {"conv": "G"}, usual))
    return mixers, Numbers(gated_conv=Number("conv_L_cache", length)), Flag("conv_bias", "gated_conv_bias")


_LFM2_NAMES = Names(tied=("tie_embedding", "tie_word_embeddings"))
_LFM3_LAYERS = ByIndex(lambda config, index: "WGAG"[index % 4] if index else "G")
_OLMO_LINEAR = Numbers(
    "linear_attention",
    heads=Number("linear_num_value_heads", lambda draft: draft["heads"]),
    key_heads=Number("linear_num_key_heads", lambda draft: draft["heads"]),
    key_dim=Number(
        "linear_key_head_dim",
        lambda draft: 3 * draft["hidden"] // (4 * draft["linear_attention"]["key_heads"]),
    ),
    head_dim=Number("linear_value_head_dim", lambda draft: 2 * draft["linear_attention"].get("key_dim", 0)),
    conv=Number("linear_conv_kernel_dim", 4),
)

FAMILIES = {
    "lfm2": Family(
        Sizes(32, 2560, 12288, 32, 8, None, 65536),
        "head_qk_norm",
        *_convolutions(3, At("GA", "full_attn_idxs", always("A"))),
        _adjusted_width,
        tied=True,
        names=_LFM2_NAMES._replace(ffn=("block_ff_dim", "intermediate_size")),
    ),
    "lfm2_moe": Family(
        Sizes(32, 2048, 7168, 32, 8, None, 65536),
        "head_qk_norm",
        *_convolutions(3, always("A")),
        Experts(32, 4, 1792, layers=After("DE", 2, "num_dense_layers")),
        tied=True,
        names=_LFM2_NAMES,
    ),
    "lfm3": Family(
        Sizes(24, 2048, 7680, 16, 4, 128, 128000),
        "head_qk_norm",
        ATTENTION_BIAS,
        *_convolutions(7, _LFM3_LAYERS),
        Numbers(window=Number("sliding_window", 256, off=True)),
        Flag("use_sandwich_norm", "post_norms", default=True),
        Flag("use_attention_gate", "head_gate", default=True),
        tied=True,
    ),
    "olmo_hybrid": Family(
        Sizes(32, 3840, 11008, 30, None, None, 100352),
        *("full_qk_norm", ATTENTION_BIAS, _OLMO_LINEAR, Mixers(Listed(LINEAR_TYPES, _OlmoLayers()))),
    ),
}
