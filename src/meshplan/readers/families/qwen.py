"""Qwen 2 to 4: dense, with experts, with linear attention, and with gated residual streams."""

from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from math import isqrt

from meshplan.errors import InputError
from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes, Step
from meshplan.readers.families.features import (
    ATTENTION_BIAS,
    MTP,
    Experts,
    Flag,
    Mixers,
    Number,
    Numbers,
    Only,
    Window,
)
from meshplan.readers.families.layer_rules import LINEAR_TYPES, After, ByIndex, Every, Listed, Rule
from meshplan.spec.shapes import Trait

MAX_NGRAM_TABLES = 512


class _SparseLayers(Rule):
    def read(self, config: Config, layers: int) -> str:
        step, dense = config.count("decoder_sparse_step", 1), config.indices("mlp_only_layers") or set()
        return "".join("D" if index in dense or (index + 1) % step else "E" for index in range(layers))


def _early_window(config: Config, index: int) -> str:
    return "AW"[index % 2 == 0 and index < config.count("max_window_layers", 28, least=0)]


def _indexer(heads: int | None) -> Step:
    """Without a default number of heads, no key has a default."""
    return Numbers(
        "sparse",
        heads=Number("indexer_n_heads", heads),
        head_dim=Number("indexer_head_dim", heads and 256),
        top_k=Number("indexer_budget", heads and 2048),
        pool=Number("indexer_compress_ratio", heads and 4),
    )


def _primes_from(start: int) -> Iterator[int]:
    return (each for each in count(max(start, 2)) if all(each % by for by in range(2, isqrt(each) + 1)))


def _ngram_embedding(config: Config, draft: Draft) -> None:
    """Each lookup of each listed layer hashes into a table whose size is the next prime."""
    layers = len(config.indices("ple_layer_ids") or ())
    if not layers:
        return
    lookups = (config.count("ngram_size", 3, least=2) - 1) * config.count("heads_per_ngram", 8)
    if layers * lookups > MAX_NGRAM_TABLES:
        raise InputError(
            f"{config.path}ple_layer_ids, ngram_size and heads_per_ngram give {layers * lookups:,} tables, "
            f"and the limit is {MAX_NGRAM_TABLES}. Lower one of them."
        )
    primes = _primes_from(config.count("ngram_vocab_size_base", 20_000_000, most=2**28))
    multiple = config.count("make_ngram_vocab_size_divisible_by", 128)
    draft["ngram_embedding"] = {
        "layers": layers,
        "rows": sum(-(-sum(islice(primes, lookups)) // multiple) * multiple for _ in range(layers)),
        "row_dim": config.count("ple_embed_dim", draft["hidden"]) // lookups,
        "lookups": lookups,
        "conv": config.count("ple_conv_kernel_size", 4),
    }


_DENSE = Sizes(32, 4096, 22016, 32, 32, None, 151936)
_MOE = Sizes(24, 2048, 5632, 16, 16, None, 151936)
_HYBRID_MOE = Sizes(40, 2048, 512, 16, 2, 256, 248320)
_NO_DENSE_WIDTH = Names(ffn="moe_intermediate_size")
_Window = partial(Window, 4096, switch="use_sliding_window")
_LATE_WINDOWS = _Window(After("AW", 28, "max_window_layers"))
_Shared = partial(Experts, shared_key="shared_expert_intermediate_size")
_Sparse = partial(_Shared, layers=_SparseLayers(), dense_below=1)
_QWEN3: tuple[Trait | Step, ...] = "head_qk_norm", ATTENTION_BIAS
_LINEAR: tuple[Trait | Step, ...] = (
    *(*_QWEN3, "attention_gate", "shared_expert_gate", Only("attn_output_gate", True), MTP),
    Numbers(
        "linear_attention",
        heads=Number("linear_num_value_heads", 32),
        head_dim=Number("linear_value_head_dim", 128),
        key_heads=Number("linear_num_key_heads", 16),
        key_dim=Number("linear_key_head_dim", 128),
        conv=Number("linear_conv_kernel_dim", 4),
    ),
)
_HYBRID = (*_LINEAR, Mixers(Listed(LINEAR_TYPES, Every("LA", 4, "full_attention_interval"))))
_INDEXED = dict.fromkeys(("indexed_attention", "full_attention", "qwen_sparse_attention"), "S")
_QWEN4 = (
    *_LINEAR,
    Only("indexer_kv_heads", 1),
    Mixers(Listed(_INDEXED | {"linear_attention": "L"}, Every("LS", 4, "full_attention_interval"))),
    Numbers(residual_streams=Number("hc_count", 4), stream_rank=Number("hc_lowrank", 320)),
)
_QWEN4_MOE = (*_QWEN4, _Shared(512, 10, shared_width=512), _ngram_embedding)
_QWEN2_VL = Family(
    Sizes(80, 8192, 29568, 64, 8, None, 152064),
    "qkv_bias",
    _Window(After("AW", 80, "max_window_layers")),
    names=Names(head_dim=()),
)

FAMILIES = {
    "qwen2": Family(_DENSE, "qkv_bias", _LATE_WINDOWS),
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen2_moe": Family(
        _MOE,
        "shared_expert_gate",
        Flag("qkv_bias", "qkv_bias", default=True),
        _Window(ByIndex(_early_window)),
        _Sparse(60, 4, 1408, shared_width=5632),
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen3": Family(_DENSE._replace(head_dim=128), *_QWEN3, _LATE_WINDOWS),
    "qwen3_5_moe_text": Family(
        _HYBRID_MOE, *_HYBRID, _Shared(256, 8, shared_width=512), names=_NO_DENSE_WIDTH
    ),
    "qwen3_5_text": Family(Sizes(32, 4096, 12288, 16, 4, 256, 248320), *_HYBRID),
    "qwen3_moe": Family(
        Sizes(24, 2048, 6144, 32, 4, None, 151936),
        *_QWEN3,
        _Window(),
        _Sparse(128, 8, 768),
    ),
    "qwen3_next": Family(
        Sizes(48, 2048, 5632, 16, 2, 256, 151936),
        *_HYBRID,
        _Sparse(512, 10, 512, shared_width=512),
    ),
    "qwen3_vl_moe_text": Family(_MOE, *_QWEN3, _Sparse(60, 4, 1408)),
    "qwen3_vl_text": Family(_DENSE._replace(head_dim=128), *_QWEN3),
    "qwen4_exp_text": Family(_HYBRID_MOE, *_QWEN4_MOE, _indexer(None), names=_NO_DENSE_WIDTH),
    "qwen4_moe_text": Family(_HYBRID_MOE, *_QWEN4_MOE, _indexer(4), names=_NO_DENSE_WIDTH),
    "qwen4_text": Family(_HYBRID_MOE._replace(ffn=12288), *_QWEN4, _indexer(16)),
}
