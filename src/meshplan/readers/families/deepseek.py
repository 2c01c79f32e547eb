"""DeepSeek V2 to V4, and the families that grew from them."""

from dataclasses import dataclass
from functools import partial

from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes, Step
from meshplan.readers.families.features import (
    ATTENTION_BIAS,
    MLP_BIAS,
    MTP,
    Experts,
    Flag,
    Mixers,
    Number,
    Numbers,
    Only,
)
from meshplan.readers.families.layer_rules import (
    LINEAR_TYPES,
    After,
    ByIndex,
    Listed,
    Rule,
    always,
    listed_experts,
)

_V3 = Sizes(61, 7168, 18432, 128, None, None, 129280)
_GLM = Sizes(46, 4096, 10944, 96, 8, None, 151552)
_LATENT_NAMES = Names(kv_heads=(), head_dim=())  # they size nothing in latent attention
_Latent = partial(Family, names=_LATENT_NAMES)
_Routed = partial(
    Experts,
    count_key=("num_local_experts", "num_experts", "n_routed_experts"),
    top_k_key=("num_experts_per_token", "num_experts_per_tok"),
    shared_key=("num_shared_experts", "n_shared_experts"),
)
_INDEXERS = {"full": "S", "shared": "R", "F": "S", "S": "R"}


@dataclass(frozen=True)
class _DenseFirst(Rule):
    """The authors' code also honours `moe_layer_freq`, which transformers ignores."""

    layers: int

    def read(self, config: Config, layers: int) -> str:
        pattern = listed_experts(After("DE", self.layers, "first_k_dense_replace")).read(config, layers)
        step = config.count("moe_layer_freq", 1)
        return "".join("D" if index % step else letter for index, letter in enumerate(pattern))


@dataclass(frozen=True)
class _LatentAttention:
    q_rank: int | None = 1536
    nope: int = 128
    value: int = 128

    def __call__(self, config: Config, draft: Draft) -> None:
        ATTENTION_BIAS(config, draft)
        draft["mla"] = {
            "q_rank": config.optional("q_lora_rank", self.q_rank) or 0,
            "kv_rank": config.count("kv_lora_rank", 512),
            "nope_dim": config.count("qk_nope_head_dim", self.nope),
            "v_dim": config.count("v_head_dim", self.value),
            "rope_dim": config.count("qk_rope_head_dim", 64, least=0),
        }


def _experts(count: int, top_k: int | None, width: int, shared: int, dense: int) -> tuple[Step, ...]:
    return MTP, _Routed(count, top_k, width, shared, _DenseFirst(dense))


def _indexer(heads: int, top_k: int) -> Step:
    return Numbers(
        "sparse",
        heads=Number("index_n_heads", heads),
        head_dim=Number("index_head_dim", 128),
        top_k=Number("index_topk", top_k),
    )


def _glm_indexer(config: Config, index: int) -> str:
    step, offset = config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2, least=0)
    return "R" if max(index - offset + 1, 0) % step else "S"


class _KimiLayers(Rule):
    def read(self, config: Config, layers: int) -> str:
        section = config.section("linear_attn_config")
        full, linear = section.indices("full_attn_layers"), section.indices("kda_layers")
        if full is None or linear is None:
            return "".join("L" if index % 4 or not index else "A" for index in range(layers))
        if sorted([*full, *linear]) != list(range(1, layers + 1)):
            raise section.refusal(
                "kda_layers", f"With full_attn_layers, it should list each of 1 to {layers} once."
            )
        return "".join("AL"[index + 1 in linear] for index in range(layers))


def _kimi(config: Config, draft: Draft) -> None:
    """Kimi's delta rule, and what Kimi K3 adds: a full gate, latent experts and attention residuals."""
    linear, full_gate = draft["linear_attention"], config.flag("linear_attn_config.use_full_rank_gate")
    linear["kind"] = "kimi_delta_full_gate" if full_gate else "kimi_delta"
    linear |= {"key_heads": linear["heads"], "key_dim": linear["head_dim"]}
    if "moe" in draft and (latent := config.optional("routed_expert_hidden_size")):
        draft["moe"]["latent"] = latent
        if config.flag("latent_moe_use_norm"):
            draft["traits"].append("latent_norm")
    if config.optional("attn_res_block_size"):
        draft["traits"].append("attention_residuals")


def _half_layers(config: Config) -> Config:
    """A LongCat layer has two attentions and two dense parts, the first with experts beside it."""
    halves = config.layers("num_hidden_layers", 0) or 2 * config.layers("num_layers", None)
    return config.changed(num_hidden_layers=halves - halves % 2)


_V4_MIXERS = Listed(
    {"sliding_attention": "W", "compressed_sparse_attention": "C", "heavily_compressed_attention": "H"},
    Listed(
        {0: "W", 4: "C", 128: "H"},
        ByIndex(lambda config, index: "HC"[index > 1 and index % 2]),
        "compress_ratios",
        spare=True,
    ),
    spare=True,
)
_GLM_MIXERS = Listed(
    _INDEXERS,
    Listed(_INDEXERS, ByIndex(_glm_indexer), "index_topk_pattern", spare=True),
    "indexer_types",
    spare=True,
)
_HY_MIXERS = Listed(
    _INDEXERS, ByIndex(lambda config, index: "RS"[index % 4 == 1 or not index]), "indexer_types"
)
_STREAMS = Numbers(residual_streams=Number("hc_mult", 4))

FAMILIES = {
    "deepseek_v2": _Latent(
        Sizes(32, 4096, 11008, 32, None, None, 102400),
        _LatentAttention(),
        MLP_BIAS,
        *_experts(64, None, 1407, 2, 0),
    ),
    "deepseek_v3": _Latent(_V3, _LatentAttention(), *_experts(256, 8, 2048, 1, 3)),
    "deepseek_v32": _Latent(
        _V3, _LatentAttention(), Mixers(always("S")), _indexer(64, 2048), *_experts(256, 8, 2048, 1, 3)
    ),
    "deepseek_v4": Family(
        Sizes(43, 4096, 2048, 64, 1, 512, 129280),
        *(Only("n_shared_experts", 1), MLP_BIAS, MTP, _STREAMS, Mixers(_V4_MIXERS), _indexer(64, 512)),
        Numbers(window=Number("sliding_window", 128)),
        Numbers(
            "compressed",
            q_rank=Number("q_lora_rank", 1024),
            out_rank=Number("o_lora_rank", 1024),
            out_groups=Number("o_groups", 8),
            sparse_rate=Number(("compress_rate_csa", "compress_rates.compressed_sparse_attention"), 4),
            heavy_rate=Number(("compress_rate_hca", "compress_rates.heavily_compressed_attention"), 128),
        ),
        _Routed(256, 6, beside_dense=True),
        names=Names(ffn=("intermediate_size", "moe_intermediate_size"), kv_heads=()),
    ),
    "glm4_moe": Family(
        _GLM,
        Flag("attention_bias", "qkv_bias"),
        Flag("use_qk_norm", "head_qk_norm"),
        *_experts(128, 8, 1408, 1, 1),
    ),
    "glm4_moe_lite": _Latent(
        Sizes(47, 2048, 10240, 20, None, None, 154880),
        _LatentAttention(768, 192, 256),
        *_experts(64, 4, 1536, 1, 1),
    ),
    "glm4v_moe_text": Family(
        _GLM._replace(vocab=151424),
        Flag("attention_bias", "qkv_bias", default=True),
        *_experts(128, 8, 1408, 1, 1),
    ),
    "glm_moe_dsa": _Latent(
        Sizes(78, 6144, 12288, 64, None, None, 154880),
        *(_LatentAttention(2048, 192, 256), Mixers(_GLM_MIXERS), _indexer(32, 2048)),
        *_experts(256, 8, 2048, 1, 3),
    ),
    "hy_v4": _Latent(
        Sizes(34, 2816, 6912, 32, None, None, 120832),
        *("attention_gate", "sinks", "unmixed_streams"),
        *(_LatentAttention(1536, 192, 256), Mixers(_HY_MIXERS), _indexer(16, 2048), _STREAMS, MTP),
        _Routed(256, 8, 768, 1, listed_experts(After("DE", 1))),
    ),
    "kimi_linear": _Latent(
        Sizes(27, 2304, 9216, 32, None, None, 163840),
        _LatentAttention(None),
        Flag("mla_use_output_gate", "attention_gate"),
        Mixers(Listed(LINEAR_TYPES, _KimiLayers())),
        Numbers(
            "linear_attention",
            heads=Number(("linear_attn_config.num_heads", "linear_num_heads"), 32),
            head_dim=Number(("linear_attn_config.head_dim", "linear_head_dim"), 128),
            conv=Number(("linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"), 4),
        ),
        MTP,
        _Routed(
            256,
            8,
            1024,
            1,
            _DenseFirst(1),
            count_key=("num_local_experts", "n_routed_experts", "num_experts"),
        ),
        _kimi,
    ),
    "longcat_flash": Family(
        Sizes(56, 6144, 12288, 64, None, None, 131072),
        _LatentAttention(),
        Flag("router_bias", "router_bias"),
        _Routed(
            512,
            12,
            2048,
            layers=ByIndex(lambda config, index: "ED"[index % 2]),
            beside_dense=True,
            top_k_key=("num_experts_per_tok", "moe_topk"),
            width_key=("moe_intermediate_size", "expert_ffn_hidden_size"),
        ),
        Numbers("moe", zero_experts=Number("zero_expert_num", 256, off=True)),
        names=_LATENT_NAMES._replace(ffn=("intermediate_size", "ffn_hidden_size")),
        prepare=_half_layers,
    ),
}
