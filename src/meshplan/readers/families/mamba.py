"""Families with Mamba layers."""

from dataclasses import dataclass

from meshplan.errors import InputError
from meshplan.readers.families.config import Config, Keys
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
)
from meshplan.readers.families.layer_rules import At, Listed, Rule, always
from meshplan.readers.families.llama import LLAMA
from meshplan.readers.families.mixtures import ROUTED_EXPERTS

_TYPES = {"linear_attention": "M", "mamba": "M", "full_attention": "A", "attention": "A"}
_NEMOTRON_TYPES = _TYPES | {"mlp": "D", "moe": "E"}
_NEMOTRON_SIGNS = {"M": "M", "*": "A", "-": "D", "E": "E"}


def _without_auto(config: Config) -> Config:
    return config.changed(
        **{key: None for key in ("mamba_d_head", "mamba_dt_rank") if config.get(key) == "auto"}
    )


@dataclass(frozen=True)
class _Mamba2:
    """Heads that together are a multiple of hidden wide, or as wide as a key whose default is `width`."""

    width: int | None = None
    expand: Keys = "mamba_expand"
    head_dim: str = "mamba_d_head"

    def __call__(self, config: Config, draft: Draft) -> None:
        width = self.width and config.optional("mamba_d_ssm", self.width)
        width = width or config.count(self.expand, 2) * draft["hidden"]
        heads = draft["mamba"]["heads"]
        draft["mamba"]["head_dim"] = config.count(self.head_dim, width // heads)
        if heads * draft["mamba"]["head_dim"] != width:
            raise config.refusal(self.head_dim, f"The {heads} Mamba heads should together be {width:,} wide.")


_MAMBA1_SIZES = Numbers(
    "mamba1",
    state=Number("mamba_d_state", 16),
    step_rank=Number("mamba_dt_rank", lambda draft: -(-draft["hidden"] // 16)),
    conv=Number("mamba_d_conv", 4),
)


def _mamba1(config: Config, draft: Draft) -> None:
    _MAMBA1_SIZES(config, draft)
    draft["mamba1"]["width"] = config.count("mamba_expand", 2) * draft["hidden"]


@dataclass(frozen=True)
class _Periodic(Rule):
    """Jamba's: the second letter at an offset in each period."""

    letters: str
    prefix: str
    period: int
    offset: int

    def read(self, config: Config, layers: int) -> str:
        period = config.count(f"{self.prefix}_layer_period", self.period)
        offset = config.count(f"{self.prefix}_layer_offset", self.offset, least=0)
        return "".join(self.letters[index % period == offset] for index in range(layers))


def _nemotron_parts(config: Config) -> str:
    """In Nemotron-H each layer is a single part: a mixer or a feed-forward network."""
    parts = (
        config.letters("layer_types", _NEMOTRON_TYPES, None)
        or config.letters("layers_block_type", _NEMOTRON_TYPES, None)
        or config.letters("hybrid_override_pattern", _NEMOTRON_SIGNS, None)
    )
    if not parts:
        raise InputError("hybrid_override_pattern is missing. Add it, with M, *, - or E for each layer.")
    return parts


def _nemotron_depth(config: Config) -> Config:
    """As in transformers, the pattern alone gives the depth."""
    head_dim = config.count(("head_dim", "attention_head_dim"), 128)
    return config.changed(num_hidden_layers=len(_nemotron_parts(config)), head_dim=head_dim)


def _nemotron_layers(config: Config, draft: Draft) -> None:
    parts = _nemotron_parts(config)
    draft["mixers"] = parts.replace("D", "-").replace("E", "-")
    draft["feed_forwards"] = parts.replace("M", "-").replace("A", "-")


_GRANITE_EXPERTS = Experts(
    8,
    2,
    shared_width=1024,
    dense_below=1,
    count_key="num_local_experts",
    shared_key="shared_intermediate_size",
)


def _granite_feed_forward(config: Config, draft: Draft) -> None:
    """The shared expert is always there. Without routed ones it is the dense part."""
    _GRANITE_EXPERTS(config, draft)
    if "moe" not in draft:
        draft["ffn"] = config.count("shared_intermediate_size", 1024)


def _no_feed_forward(config: Config, draft: Draft) -> None:
    draft["feed_forwards"] = "-" * draft["layers"]


_BAMBA = Sizes(32, 4096, 14336, 32, 8, None, 128000)
_CONV_BIAS = Flag("mamba_conv_bias", "mamba_conv_bias", default=True)
_BIASES = Flag("mamba_proj_bias", "mamba_bias"), _CONV_BIAS
_SIZES = Numbers(
    "mamba",
    heads=Number("mamba_n_heads", 128),
    state=Number("mamba_d_state", 256),
    groups=Number("mamba_n_groups", 1),
    conv=Number("mamba_d_conv", 4),
)
_GRANITE_MIXERS = Listed(_TYPES, Listed(_TYPES, always("M"), "layers_block_type"))

FAMILIES = {
    "bamba": Family(
        _BAMBA,
        ATTENTION_BIAS,
        MLP_BIAS,
        *_BIASES,
        _SIZES,
        _Mamba2(),
        Mixers(At("MA", "attn_layer_indices", always("M"))),
        prepare=_without_auto,
    ),
    "falcon_h1": Family(
        _BAMBA,
        *(ATTENTION_BIAS, MLP_BIAS, _CONV_BIAS, _SIZES, _Mamba2(1024), Mixers(always("P"))),
        Flag("mamba_proj_bias", "mamba_in_bias"),
        Flag("projectors_bias", "mamba_out_bias"),
        Flag("mamba_rms_norm", "no_mamba_norm", unless=True),
        prepare=_without_auto,
    ),
    "granitemoehybrid": Family(
        LLAMA,
        ATTENTION_BIAS,
        *_BIASES,
        _SIZES,
        _Mamba2(),
        Mixers(_GRANITE_MIXERS),
        _granite_feed_forward,
        prepare=_without_auto,
    ),
    "jamba": Family(
        _BAMBA._replace(vocab=65536),
        *(*_BIASES, _mamba1, Mixers(_Periodic("BA", "attn", 8, 4))),
        Experts(16, 2, layers=_Periodic("DE", "expert", 2, 1), dense_below=2),
        prepare=_without_auto,
    ),
    "mamba2": Family(
        Sizes(64, 4096, None, 128, None, 64, 32768),
        Flag("use_bias", "mamba_bias"),
        Flag("use_conv_bias", "mamba_conv_bias", default=True),
        Numbers(
            "mamba",
            heads=Number("num_heads", 128),
            state=Number("state_size", 128),
            groups=Number("n_groups", 8),
            conv=Number("conv_kernel", 4),
        ),
        *(_Mamba2(expand="expand", head_dim="head_dim"), Mixers(always("M")), _no_feed_forward),
        names=Names(ffn=(), heads="num_heads", kv_heads=()),
    ),
    "nemotron_h": Family(
        Sizes(52, 4096, 21504, 32, 8, 128, 131072),
        *(MLP_BIAS, MTP, Flag("use_bias", "mamba_bias")),
        Flag(("mamba_conv_bias", "use_conv_bias"), "mamba_conv_bias", default=True),
        Numbers(
            "mamba",
            heads=Number("mamba_num_heads", 128),
            head_dim=Number("mamba_head_dim", 64),
            state=Number("ssm_state_size", 128),
            groups=Number(("mamba_n_groups", "n_groups"), 8),
            conv=Number(("mamba_d_conv", "conv_kernel"), 4),
        ),
        Experts(
            8,
            2,
            7688,
            shared_width=7688,
            dense_below=1,
            count_key=ROUTED_EXPERTS,
            shared_key="moe_shared_expert_intermediate_size",
        ),
        Numbers("moe", latent=Number("moe_latent_size", off=True)),
        _nemotron_layers,
        gated=False,
        prepare=_nemotron_depth,
    ),
}
