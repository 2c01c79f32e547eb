"""A model's shape as MaxText's keys, and back."""

from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.models import lost_in, preset_called
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.model import Model

# Each decoder block's traits, and its cycle of window and full attention.
_BLOCKS: dict[str, tuple[tuple[str, ...], str]] = {
    "llama2": ((), "A"),
    "mistral": ((), "A"),
    "mixtral": ((), "A"),
    "gemma": ((), "A"),
    "deepseek": ((), "A"),
    "qwen2": (("qkv_bias",), "A"),
    "qwen3": (("head_qk_norm",), "A"),
    "qwen3_moe": (("head_qk_norm",), "A"),
    "gemma2": (("post_norms",), "WA"),
    "gemma3": (("head_qk_norm", "post_norms"), "WWWWWA"),
    "gpt_oss": (("expert_bias", "out_bias", "qkv_bias", "router_bias", "sinks"), "WA"),
}
_SPARSE_BLOCKS = ("mixtral", "deepseek", "qwen3_moe", "gpt_oss")
_SIZES = {
    "base_emb_dim": ("hidden", 2048),
    "base_mlp_dim": ("ffn", 7168),
    "base_num_query_heads": ("heads", 16),
    "base_num_kv_heads": ("kv_heads", 16),
    "head_dim": ("head_dim", 128),
    "vocab_size": ("vocab", 32000),
}
_MLA = {
    "q_lora_rank": ("q_rank", 0),
    "kv_lora_rank": ("kv_rank", 512),
    "qk_nope_head_dim": ("nope_dim", 128),
    "qk_rope_head_dim": ("rope_dim", 64),
    "v_head_dim": ("v_dim", 128),
}
# The keys that switch on what a block's traits name.
_TRAIT_KEYS = {
    "qkv_bias": ("attention_bias",),
    "head_qk_norm": ("use_qk_norm",),
    "post_norms": ("use_post_attn_norm", "use_post_ffw_norm"),
    "sinks": ("attention_sink",),
    "expert_bias": ("mlp_bias",),
    "router_bias": ("routed_bias",),
}
SHAPE_KEYS = (
    *_SIZES,
    *_MLA,
    *("decoder_block", "base_num_decoder_layers", "mlp_activations", "logits_via_embedding"),
    *("sliding_window_size", "num_experts", "num_experts_per_tok", "base_moe_mlp_dim"),
    *("first_num_dense_layers", "shared_experts"),
)
_RENAMED = {
    "deepseek2-16b": "deepseek-v2-lite",
    "deepseek2-236b": "deepseek-v2",
    "deepseek3-671b": "deepseek-v3",
    "deepseek3.2-671b": "deepseek-v3.2",
    "kimi-k2-1t": "kimi-k2",
    "llama3-405b": "llama-3.1-405b",
    "llama3.3-70b": "llama-3.1-70b",
    "llama4-17b-16e": "llama-4-scout",
    "llama4-17b-128e": "llama-4-maverick",
}


def _block(model: Model) -> str:
    if model.mla and model.moe:
        return "deepseek"
    if model.family == "gemma":
        return "gemma"
    kin = [name for name in _BLOCKS if (name in _SPARSE_BLOCKS) == bool(model.moe) and name != "deepseek"]
    return min(kin, key=lambda name: len(set(model.traits).symmetric_difference(_BLOCKS[name][0])))


def shape_settings(model: Model) -> Settings:
    block, moe = _block(model), model.moe
    traits, cycle = _BLOCKS[block]
    activation = (
        "gelu"
        if block.startswith("gemma") or not model.gated
        else "sigmoid"
        if block == "gpt_oss"
        else "silu"
    )
    settings: Settings = {
        "decoder_block": block,
        "base_num_decoder_layers": -(-model.layers // 2)
        if block == "gemma2"
        else model.layers,  # it counts pairs
        **{key: getattr(model, name) for key, (name, _) in _SIZES.items()},
        "mlp_activations": [activation, "linear"][: 1 + (model.gated or bool(moe))],
        "logits_via_embedding": model.tied,
        **{key: True for trait in traits for key in _TRAIT_KEYS.get(trait, ())},
        "sliding_window_size": model.window if "W" in cycle else None,
        "mtp_num_layers": model.mtp_layers or None,
    }
    if moe:
        settings |= {
            "num_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "base_moe_mlp_dim": moe.expert_ffn,
            "base_mlp_dim": model.ffn if moe.dense_layers else moe.expert_ffn,
        }
    if block == "deepseek" and moe:
        settings |= {
            "first_num_dense_layers": moe.dense_layers,
            "shared_experts": moe.shared_ffn // moe.expert_ffn,
        }
        settings |= {"attention_type": "mla"} | {
            key: getattr(model.mla, name) for key, (name, _) in _MLA.items()
        }
    if block == "gpt_oss":
        settings["inhomogeneous_layer_cycle_interval"] = 2
    if block == "gemma3":  # its query scale follows from the name
        settings |= {
            "model_name": "gemma3-27b" if model.hidden == 5376 else "gemma3-12b",
            "override_model_config": True,
        }
    return {key: value for key, value in settings.items() if value is not None}


def lacks(model: Model, seq_len: int | None) -> list[str]:
    options = Options()
    options.add_document(shape_settings(model))
    return lost_in(model, _read_shape(options), seq_len)


def _read_experts(options: Options, block: str, ffn: int) -> dict[str, Any]:
    if block not in _SPARSE_BLOCKS:
        return {}
    width = options.whole("base_moe_mlp_dim", least=-1) or -1
    width = width if width > 0 else ffn
    moe = {
        "experts": options.count("num_experts"),
        "top_k": options.whole("num_experts_per_tok") or 1,
        "expert_ffn": width,
    }
    if block != "deepseek":
        return {"moe": moe}
    moe["dense_layers"] = options.whole("first_num_dense_layers", least=0) or 0
    moe["shared_ffn"] = (options.whole("shared_experts", least=0) or 0) * width
    options.accept("attention_type")
    return {"moe": moe, "mla": options.numbers(_MLA)}


def _read_shape(options: Options) -> Model:
    block = options.text("decoder_block") or "llama2"
    if block not in _BLOCKS:
        raise InputError(
            f"the decoder_block {shown(block)} is not read from keys. Pass --model, with its config.json."
        )
    traits, cycle = _BLOCKS[block]
    options.accept(
        *(key for trait in traits for key in _TRAIT_KEYS.get(trait, ())), "inhomogeneous_layer_cycle_interval"
    )
    shape: dict[str, Any] = options.numbers(_SIZES)
    shape["layers"] = (options.whole("base_num_decoder_layers") or 16) * (2 if block == "gemma2" else 1)
    # Each doubling of the scale goes in turn to heads and ffn, to hidden, and to layers.
    cycles, rest = divmod((options.whole("global_parameter_scale") or 1).bit_length() - 1, 3)
    for name, extra in (("heads", 0), ("kv_heads", 0), ("ffn", 0), ("hidden", 1), ("layers", 2)):
        shape[name] <<= cycles + (rest > extra)
    window = options.whole("sliding_window_size", least=0) if "W" in cycle else None
    return Model.parse(
        {
            **shape,
            **_read_experts(options, block, shape["ffn"]),
            **({"window": window, "mixers": cycle[: shape["layers"]]} if window else {}),
            "traits": traits,
            "gated": "," in (options.text("mlp_activations") or ","),
            "tied": options.truth("logits_via_embedding"),
            "mtp_layers": options.whole("mtp_num_layers", least=0) or 0,
        },
        at="model",
    )


def read_model(options: Options, given: Given) -> Model | None:
    """None where only the user's --model tells."""
    options.accept("model_name")
    name = options.peek("model_name") if given.model else options.text("model_name", flag="--model")
    preset = preset_called(_RENAMED.get(name or "", name or ""))
    if preset:  # MaxText's own have no multi-token prediction unless it is asked for
        preset = preset.model_copy(update={"mtp_layers": options.whole("mtp_num_layers", least=0) or 0})
        if not any(map(options.has, SHAPE_KEYS)) or lacks(preset, None):
            return preset
        options.set_defaults(shape_settings(preset))
    elif given.model and not options.has("base_emb_dim"):
        return None
    elif name not in (None, "default") and not options.has("base_emb_dim"):
        raise InputError(f"model_name {shown(name)} is not a preset. Pass --model, with its config.json.")
    return _read_shape(options)
