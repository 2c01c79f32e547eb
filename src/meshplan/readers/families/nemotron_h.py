"""Nemotron-H and Nemotron 3, in which each layer is a single part."""

from dataclasses import replace

from meshplan.errors import InputError
from meshplan.readers.families.common import Sizes, decoder, mtp_layers, routed, when
from meshplan.readers.families.config import Config, Draft, Reader

_SIGNS = {"M": "M", "*": "A", "-": "D", "E": "E"}
_NAMES = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "A",
    "full_attention": "A",
    "mlp": "D",
    "moe": "E",
}


def _parts(config: Config) -> str:
    parts = (
        config.letters("layer_types", _NAMES, None)
        or config.letters("layers_block_type", _NAMES, None)
        or config.letters("hybrid_override_pattern", _SIGNS, None)
    )
    if not parts:
        raise InputError("hybrid_override_pattern is missing. Add it, with M, *, - or E for each layer.")
    return parts


def nemotron_h(config: Config) -> Draft:
    parts = _parts(config)
    # As in transformers, the pattern alone gives the depth.
    config = replace(config, values={**config.values, "num_hidden_layers": len(parts)})
    draft = decoder(
        config,
        Sizes(len(parts), 4096, 21504, 32, 8, config.count("attention_head_dim", 128), 131072),
        *when(config, "mlp_bias", "ffn_bias"),
        *when(config, "use_bias", "mamba_bias"),
        *when(config, ("mamba_conv_bias", "use_conv_bias"), "mamba_conv_bias", default=True),
    )
    draft = routed(
        draft,
        config.count(("num_local_experts", "n_routed_experts"), 8, least="E" in parts),
        config.count("num_experts_per_tok", 2),
        config.count("moe_intermediate_size", 7688),
        config.count("moe_shared_expert_intermediate_size", 7688),
        parts.replace("M", "-").replace("A", "-"),
    )
    draft["moe"]["latent"] = config.optional("moe_latent_size")
    return draft | {
        "gated": False,
        "mixers": parts.replace("D", "-").replace("E", "-"),
        "mtp_layers": mtp_layers(config),
        "mamba": {
            "heads": config.count("mamba_num_heads", 128),
            "head_dim": config.count("mamba_head_dim", 64),
            "state": config.count("ssm_state_size", 128),
            "groups": config.count(("mamba_n_groups", "n_groups"), 8),
            "conv": config.count(("mamba_d_conv", "conv_kernel"), 4),
        },
    }


READERS: dict[str, Reader] = {"nemotron_h": nemotron_h}
