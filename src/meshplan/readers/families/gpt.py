"""The older families: layer norms, ungated feed-forward networks, and key names of their own."""

from functools import partial

from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes
from meshplan.readers.families.features import Flag, Number, Numbers, Only
from meshplan.spec.shapes import Trait

_LINEAR_BIAS: tuple[Trait, ...] = ("qkv_bias", "out_bias", "ffn_bias")
_CLASSIC = Names(kv_heads=(), head_dim=())
_SHORT = _CLASSIC._replace(layers=("num_hidden_layers", "n_layer"), heads=("num_attention_heads", "n_head"))
_GPT2_NAMES = _SHORT._replace(hidden=("hidden_size", "n_embd"), ffn="n_inner")
_BLOOM_NAMES = _SHORT._replace(hidden=("n_embed", "hidden_size"), ffn=())
_FALCON_NAMES = _BLOOM_NAMES._replace(ffn="ffn_hidden_size")
_MPT_NAMES = Names(
    ("num_hidden_layers", "n_layers"),
    ("hidden_size", "d_model"),
    (),
    ("num_attention_heads", "n_heads"),
    (),
    (),
)
_GPT2 = Sizes(12, 768, None, 12, None, None, 50257)
_POSITIONS = Numbers(positions=Number(("max_position_embeddings", "n_positions"), 1024))
_DECODER_ONLY = Only("add_cross_attention", False)
_Classic = partial(Family, tied=True, gated=False)


def _multi_query(config: Config, draft: Draft) -> None:
    if config.flag("multi_query", True):
        draft["kv_heads"] = 1


def _falcon_attention(config: Config, draft: Draft) -> None:
    grouped = config.flag("new_decoder_architecture")
    if grouped:
        draft["kv_heads"] = config.count("num_kv_heads", draft["heads"])
    else:
        _multi_query(config, draft)
    if config.flag("parallel_attn", True) and config.count("num_ln_in_parallel_attn", 1 + grouped) != 2:
        draft["traits"].append("shared_norm")


_OPT_OFFSET = 2  # rows of the position table before the first position


def _opt_embedding(config: Config, draft: Draft) -> None:
    if (width := config.count("word_embed_proj_dim", draft["hidden"])) != draft["hidden"]:
        draft["embedding_dim"] = width
    draft["positions"] = config.count("max_position_embeddings", 2048) + _OPT_OFFSET


def _mpt(config: Config, draft: Draft) -> None:
    """As its authors define it: transformers ignores `expansion_ratio`, `no_bias` and `alibi`."""
    draft["ffn"] = config.count("expansion_ratio", 4) * draft["hidden"]
    if not config.flag("no_bias", True):
        draft["traits"] += [*_LINEAR_BIAS, "norm_bias"]
    if config.flag("learned_pos_emb", True) and not config.flag("attn_config.alibi", True):
        draft["positions"] = config.count("max_seq_len", 2048)


FAMILIES = {
    "bloom": _Classic(
        Sizes(2, 64, None, 8, None, None, 250880),
        *_LINEAR_BIAS,
        "norm_bias",
        "embedding_norm",
        names=_BLOOM_NAMES,
    ),
    "falcon": _Classic(
        Sizes(32, 4544, None, 71, None, None, 65024),
        "norm_bias",
        Flag("bias", *_LINEAR_BIAS),
        _falcon_attention,
        names=_FALCON_NAMES,
    ),
    "gpt2": _Classic(_GPT2, *_LINEAR_BIAS, "norm_bias", _DECODER_ONLY, _POSITIONS, names=_GPT2_NAMES),
    "gpt_bigcode": _Classic(
        _GPT2, *_LINEAR_BIAS, "norm_bias", _DECODER_ONLY, _POSITIONS, _multi_query, names=_GPT2_NAMES
    ),
    "gpt_neox": _Classic(
        Sizes(44, 6144, 24576, 64, None, None, 50432),
        "ffn_bias",
        "norm_bias",
        Flag("attention_bias", "qkv_bias", "out_bias", default=True),
        tied=False,
        names=_CLASSIC,
    ),
    "gptj": _Classic(
        Sizes(28, 4096, None, 16, None, None, 50400),
        *("ffn_bias", "norm_bias", "head_bias", "shared_norm"),
        tied=False,
        names=_GPT2_NAMES,
    ),
    "mpt": _Classic(
        Sizes(24, 2048, None, 16, None, None, 50368),
        Only("attn_config.attn_type", "multihead_attention"),
        Only("attn_config.qk_ln", False),
        _mpt,
        names=_MPT_NAMES,
    ),
    "opt": _Classic(
        Sizes(12, 768, 3072, 12, None, None, 50272),
        Flag("enable_bias", *_LINEAR_BIAS, default=True),
        Flag("layer_norm_elementwise_affine", "norm_bias", default=True),
        Flag("layer_norm_elementwise_affine", "weightless_norms", default=True, unless=True),
        Flag("do_layer_norm_before", "no_final_norm", default=True, unless=True),
        Flag("_remove_final_layer_norm", "no_final_norm"),
        _opt_embedding,
        names=_CLASSIC._replace(ffn="ffn_dim"),
    ),
}
