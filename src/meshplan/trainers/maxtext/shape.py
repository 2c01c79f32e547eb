"""A model's shape as MaxText's keys, and back."""

from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.models import lost_in, preset_called
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.model import Model
from meshplan.trainers.maxtext.blocks import BLOCKS, block_of
from meshplan.trainers.maxtext.parts import PART_KEYS, part_settings, read_parts

_SIZES = {
    "base_emb_dim": ("hidden", 2048),
    "base_mlp_dim": ("ffn", 7168),
    "base_num_query_heads": ("heads", 16),
    "base_num_kv_heads": ("kv_heads", 16),
    "head_dim": ("head_dim", 128),
    "vocab_size": ("vocab", 32000),
}
# The keys that switch on what a block's traits name.
_TRAIT_KEYS = {
    "qkv_bias": ("attention_bias",),
    "head_qk_norm": ("use_qk_norm",),
    "full_qk_norm": ("use_qk_norm",),
    "post_norms": ("use_post_attn_norm", "use_post_ffw_norm"),
    "sinks": ("attention_sink",),
    "expert_bias": ("mlp_bias",),
    "router_bias": ("routed_bias",),
}
_CYCLE = "inhomogeneous_layer_cycle_interval"
_NORMS_ALL_HEADS = "olmo3-7b"  # layers/attentions.py: under this name, one norm spans all heads of a query
_SCANNED_BY_CYCLE = ("gpt_oss", "olmo3", "llama4", "qwen3_next", "qwen3_5")
SHAPE_KEYS = (
    *_SIZES,
    *PART_KEYS,
    *("decoder_block", "base_num_decoder_layers", "mlp_activations", "logits_via_embedding"),
)
_RENAMED = {
    "deepseek2-16b": "deepseek-v2-lite",
    "deepseek2-236b": "deepseek-v2",
    "deepseek3-671b": "deepseek-v3",
    "deepseek3-671b-2dfsdp": "deepseek-v3",
    "deepseek3-671b-batchsplit": "deepseek-v3",
    "deepseek3.2-671b": "deepseek-v3.2",
    "deepseek4-284b": "deepseek-v4-flash",
    "gemma4-26b": "gemma-4-26b-a4b",
    "kimi-k2-1t": "kimi-k2",
    "llama3-405b": "llama-3.1-405b",
    "llama4-17b-16e": "llama-4-scout",
    "llama4-17b-128e": "llama-4-maverick",
    "mistral-7b": "mistral-7b-v0.2",  # its block has no window
    "qwen3-480b-a35b": "qwen3-coder-480b-a35b",
    "qwen3-4b-thinking-2507": "qwen3-4b",
}
# configs/models/gpt3-*.yml, for which there are no presets: hidden size, heads and layers.
_GPT3 = {"gpt3-6b": (3072, 12, 48), "gpt3-22b": (6144, 24, 48), "gpt3-175b": (12288, 96, 96)}


def _model_name(model: Model, block: str) -> str | None:
    """Some blocks take a detail from the name, such as the scale of the queries or the kind of norm."""
    if block == "gemma3":
        return "gemma3-27b" if model.hidden == 5376 else "gemma3-12b"
    if block == "gemma4_small":
        return "gemma4-e2b" if model.mixer_pattern.startswith("WWWWA") else "gemma4-e4b"
    if block == "gemma4":
        return "gemma4-26b" if model.moe else "gemma4-31b"
    return _NORMS_ALL_HEADS if "full_qk_norm" in model.traits and block in ("olmo3", "qwen3_moe") else None


def shape_settings(model: Model) -> Settings:
    block = block_of(model)
    is_gelu = block.startswith("gemma") or not model.gated
    activation = "gelu" if is_gelu else "sigmoid" if block == "gpt_oss" else "silu"
    name = _model_name(model, block)
    settings: Settings = {
        **({"model_name": name, "override_model_config": True} if name else {}),
        "decoder_block": block,
        "base_num_decoder_layers": -(-model.layers // 2) if block == "gemma2" else model.layers,  # in pairs
        **{key: getattr(model, name) for key, (name, _) in _SIZES.items()},
        "mlp_activations": [activation, "linear"][: 1 + (model.gated or bool(model.moe))],
        "logits_via_embedding": model.tied,
        **{key: True for trait in BLOCKS[block].traits for key in _TRAIT_KEYS.get(trait, ())},
        _CYCLE: len(BLOCKS[block].cycle) if block in _SCANNED_BY_CYCLE else 1 if name else None,
        "mtp_num_layers": model.mtp_layers or None,
        **part_settings(model, block),
    }
    return {key: value for key, value in settings.items() if value is not None}


def lacks(model: Model, seq_len: int | None) -> list[str]:
    if block_of(model) == "gpt3" and not model.positions:
        return ["biases together with rotary or ALiBi positions"]
    block = block_of(model)
    if model.mtp_layers and (len(BLOCKS[block].cycle) > 1 or block.startswith("qwen")):
        # models/models.py would give each a whole cycle of layers, and fails to construct Qwen's.
        return ["mtp_layers"]
    options = Options()
    options.add_document(shape_settings(model))
    try:
        rebuilt = _read_shape(options)
    except InputError:  # the nearest block's own parts do not go with this model's sizes
        return ["mix of layers"]
    return lost_in(model, rebuilt, seq_len)


def _read_shape(options: Options) -> Model:
    block = options.text("decoder_block") or "llama2"
    if block not in BLOCKS:
        raise InputError(
            f"the decoder_block {shown(block)} is not read from keys. Pass --model, with its config.json."
        )
    traits, cycle = BLOCKS[block].traits, BLOCKS[block].cycle
    options.accept(*(key for trait in traits for key in _TRAIT_KEYS.get(trait, ())))
    if block == "qwen3_moe" and options.peek("model_name") == _NORMS_ALL_HEADS:
        traits = ("full_qk_norm",)
    shape: dict[str, Any] = options.numbers(_SIZES)
    shape["layers"] = (options.whole("base_num_decoder_layers") or 16) * (2 if block == "gemma2" else 1)
    # Each doubling of the scale goes in turn to heads and ffn, to hidden, and to layers.
    cycles, rest = divmod((options.whole("global_parameter_scale") or 1).bit_length() - 1, 3)
    for name, extra in (("heads", 0), ("kv_heads", 0), ("ffn", 0), ("hidden", 1), ("layers", 2)):
        shape[name] <<= cycles + (rest > extra)
    if block in _SCANNED_BY_CYCLE:  # its scan drops the layers of a last, partial cycle
        shape["layers"] -= shape["layers"] % len(cycle)
    shape |= {
        "traits": traits,
        "gated": "," in (options.text("mlp_activations") or ","),
        "tied": options.truth("logits_via_embedding"),
        "mtp_layers": options.whole("mtp_num_layers", least=0) or 0,
    }
    return Model.parse(read_parts(options, block, shape), at="model")


def _named_model(name: str) -> Model | None:
    if name not in _GPT3:
        return preset_called(_RENAMED.get(name, name))
    hidden, heads, layers = _GPT3[name]
    sizes = {"hidden": hidden, "ffn": 4 * hidden, "heads": heads, "layers": layers}
    vocab = 50304 if name == "gpt3-175b" else 32768
    return Model(
        name=name, **sizes, vocab=vocab, positions=16384, gated=False, tied=True, traits=BLOCKS["gpt3"].traits
    )


def read_model(options: Options, given: Given) -> Model | None:
    """The model. None if the options do not give one and --model does."""
    options.accept("model_name")
    name = options.peek("model_name") if given.model else options.text("model_name", flag="--model")
    preset = _named_model(name or "")
    if preset:  # MaxText's own have no multi-token prediction unless it is asked for
        preset = preset.model_copy(update={"mtp_layers": 0})
        if not any(map(options.has, SHAPE_KEYS)) or lacks(preset, None):
            return preset.model_copy(update={"mtp_layers": options.whole("mtp_num_layers", least=0) or 0})
        options.set_defaults(shape_settings(preset))
    elif given.model and not options.has("base_emb_dim"):
        return None
    elif name not in (None, "default") and not options.has("base_emb_dim"):
        raise InputError(f"model_name {shown(name)} is not a preset. Pass --model, with its config.json.")
    return _read_shape(options)
