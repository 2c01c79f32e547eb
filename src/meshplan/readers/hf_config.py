"""A shape as the config.json that transformers loads."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from meshplan.errors import InputError
from meshplan.spec.model import Model

_PLAIN_KEYS = {"name", "family", "layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied"}
_PLAIN_FAMILIES = {"llama": "Llama", "qwen3": "Qwen3", "mixtral": "Mixtral", "qwen3_moe": "Qwen3Moe"}
_COMMON_FAMILIES = (
    *_PLAIN_FAMILIES,
    *("qwen2", "mistral", "qwen2_moe", "olmo2", "gemma2", "gemma3_text", "glm4", "glm4_moe", "deepseek_v3"),
    *("gpt2", "gpt_neox", "arcee"),
)
# transformers builds these only behind their towers.
_NOT_ALONE = (
    "glm4v_text",
    "glm4v_moe_text",
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
)


def sizing_config(model: Model) -> dict[str, Any]:
    """A config from which `AutoModelForCausalLM` builds exactly this shape, in its own family if it can.

    What sizes nothing, such as the activation and the rotary base, is left at the family's defaults.
    """
    own = [model.family] if model.family and model.family not in _NOT_ALONE else []
    if config := next(_exact_configs(model, (*own, *_COMMON_FAMILIES)), None):
        return config | {"pad_token_id": None}  # a family's default may lie beyond this vocabulary
    raise InputError(f"No config.json is written for the shape of {model.name}. Use the model's own.")


def to_hf_config(model: Model, seq_len: int = 8192) -> dict[str, Any]:
    """A whole config to train from, for plain Llama, Qwen3, Mixtral and Qwen3-MoE shapes."""
    _check_plain(model)
    config = next(_exact_configs(model, tuple(_PLAIN_FAMILIES)))
    return {
        "architectures": [f"{_PLAIN_FAMILIES[config['model_type']]}ForCausalLM"],
        **config,
        "max_position_embeddings": seq_len,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "torch_dtype": "bfloat16",
        **({"norm_topk_prob": True} if config["model_type"] == "qwen3_moe" else {}),
    }


def _check_plain(model: Model) -> None:
    keys = model.to_dict()
    extras = [key for key in keys if key not in {*_PLAIN_KEYS, "gated", "traits", "moe", "towers"}]
    extras += [trait for trait in model.traits if trait != "head_qk_norm"]
    extras += [] if model.gated else ["an ungated feed-forward part"]
    moe = keys.get("moe", {})
    extras += [f"moe.{key}" for key in moe if moe[key] and key not in ("experts", "top_k", "expert_ffn")]
    if extras:
        raise InputError(
            f"No config.json is written for a model with {', '.join(extras)}. Use the model's own."
        )


def _exact_configs(model: Model, families: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Those that read back as the same model."""
    from meshplan.readers.families import FAMILIES, read_config  # commands start faster without

    variants = [model]
    if model.moe:  # some families have one key for the width of experts and of dense layers
        variants.append(model.model_copy(update={"ffn": model.moe.expert_ffn}))
    for family in filter(FAMILIES.__contains__, families):
        for variant in variants:
            config = {"model_type": family, **FAMILIES[family].write(variant)}
            with suppress(InputError):
                if _weights(read_config(config, model.name)) == _weights(model):
                    yield config


def _weights(model: Model) -> tuple[object, ...]:
    return model.blocks, model.input_tensors, model.output_tensors, model.mtp_blocks, model.tied
