"""A shape as the config.json that transformers loads."""

from typing import Any

from meshplan.errors import InputError
from meshplan.spec.model import Model

_PLAIN_KEYS = {"name", "family", "layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied"}


def to_hf_config(model: Model, seq_len: int = 8192) -> dict[str, Any]:
    """A whole config to train from, for plain Llama, Qwen3, Mixtral and Qwen3-MoE shapes."""
    _check_plain(model)
    architecture, family, own_keys = _family_of(model)
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": family,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        **own_keys,
        "max_position_embeddings": seq_len,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "torch_dtype": "bfloat16",
    }


def _family_of(model: Model) -> tuple[str, str, dict[str, Any]]:
    """The start of the class's name, the model_type, and the keys that only that family has."""
    moe, qk_norm = model.moe, "head_qk_norm" in model.traits
    if moe is None:
        return ("Qwen3", "qwen3", {}) if qk_norm else ("Llama", "llama", {})
    keys: dict[str, Any] = {"num_experts_per_tok": moe.top_k}
    if qk_norm:
        keys |= {"num_experts": moe.experts, "moe_intermediate_size": moe.expert_ffn}
        return "Qwen3Moe", "qwen3_moe", keys | {"decoder_sparse_step": 1, "norm_topk_prob": True}
    keys |= {"num_local_experts": moe.experts, "intermediate_size": moe.expert_ffn}
    return "Mixtral", "mixtral", keys | {"sliding_window": None}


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
