"""The older families: layer norms, ungated feed-forward networks, and key names of their own."""

from meshplan.readers.families.common import ATTENTION_BIAS, Sizes, attention_bias, decoder, when
from meshplan.readers.families.config import Config, Draft, Keys, Reader
from meshplan.spec.shapes import Trait

_LINEAR_BIAS: tuple[Trait, ...] = (*ATTENTION_BIAS, "ffn_bias")
_LAYERS, _HEADS = ("num_hidden_layers", "n_layer"), ("num_attention_heads", "n_head")
_HIDDEN = ("n_embed", "hidden_size")


def _classic(config: Config, sizes: Sizes, *traits: Trait, tied: bool = True, **keys: Keys) -> Draft:
    draft = decoder(config, sizes, *traits, tied=tied, **keys)
    del draft["head_dim"], draft["kv_heads"]  # these families have no keys for them
    return draft | {"gated": False}


def gpt2(config: Config) -> Draft:
    config.only("add_cross_attention", False)
    sizes, hidden = Sizes(12, 768, None, 12, None, None, 50257), ("hidden_size", "n_embd")
    draft = _classic(
        config, sizes, *_LINEAR_BIAS, "norm_bias", layers=_LAYERS, hidden=hidden, ffn="n_inner", heads=_HEADS
    )
    return draft | {"positions": config.count(("max_position_embeddings", "n_positions"), 1024)}


def gpt_neox(config: Config) -> Draft:
    sizes = Sizes(44, 6144, 24576, 64, None, None, 50432)
    return _classic(config, sizes, *attention_bias(config, default=True), "ffn_bias", "norm_bias", tied=False)


def bloom(config: Config) -> Draft:
    sizes = Sizes(2, 64, None, 8, None, None, 250880)
    traits: tuple[Trait, ...] = (*_LINEAR_BIAS, "norm_bias", "embedding_norm")
    return _classic(config, sizes, *traits, layers=_LAYERS, hidden=_HIDDEN, ffn=(), heads=_HEADS)


def falcon(config: Config) -> Draft:
    sizes, bias = Sizes(32, 4544, None, 71, None, None, 65024), when(config, "bias", *_LINEAR_BIAS)
    draft = _classic(
        config, sizes, *bias, "norm_bias", layers=_LAYERS, hidden=_HIDDEN, ffn="ffn_hidden_size", heads=_HEADS
    )
    grouped = config.flag("new_decoder_architecture")
    if grouped:
        draft["kv_heads"] = config.count("num_kv_heads", draft["heads"])
    elif config.flag("multi_query", True):
        draft["kv_heads"] = 1
    if config.flag("parallel_attn", True) and config.count("num_ln_in_parallel_attn", 1 + grouped) != 2:
        draft["traits"].append("shared_norm")
    return draft


def mpt(config: Config) -> Draft:
    """As its authors define it: transformers ignores `expansion_ratio`, `no_bias` and `alibi`."""
    attention = config.section("attn_config")
    attention.only("attn_type", "multihead_attention")
    attention.only("qk_ln", False)
    draft = _classic(
        config,
        Sizes(24, 2048, None, 16, None, None, 50368),
        layers=("num_hidden_layers", "n_layers"),
        hidden=("hidden_size", "d_model"),
        ffn=(),
        heads=("num_attention_heads", "n_heads"),
    )
    draft["ffn"] = config.count("expansion_ratio", 4) * draft["hidden"]
    if not config.flag("no_bias", True):
        draft["traits"] += [*_LINEAR_BIAS, "norm_bias"]
    if config.flag("learned_pos_emb", True) and not attention.flag("alibi", True):
        draft["positions"] = config.count("max_seq_len", 2048)
    return draft


def opt(config: Config) -> Draft:
    sizes = Sizes(12, 768, 3072, 12, None, None, 50272)
    norms: Trait = "norm_bias" if config.flag("layer_norm_elementwise_affine", True) else "weightless_norms"
    bias = when(config, "enable_bias", *_LINEAR_BIAS, default=True)
    draft = _classic(config, sizes, *bias, norms, ffn="ffn_dim")
    if not config.flag("do_layer_norm_before", True) or config.flag("_remove_final_layer_norm"):
        draft["traits"].append("no_final_norm")
    if (width := config.count("word_embed_proj_dim", draft["hidden"])) != draft["hidden"]:
        draft["embedding_dim"] = width
    return draft | {"positions": config.count("max_position_embeddings", 2048) + 2}


READERS: dict[str, Reader] = {
    "bloom": bloom,
    "falcon": falcon,
    "gpt2": gpt2,
    "gpt_neox": gpt_neox,
    "mpt": mpt,
    "opt": opt,
}
