"""A shape as the config.json that transformers loads."""

from typing import Any

from meshplan.errors import InputError
from meshplan.spec.model import Model

_PLAIN_KEYS = {"name", "family", "layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied"}
# By whether there are experts, and whether queries and keys are normed.
_ARCHITECTURES = {
    (False, False): ("llama", "Llama"),
    (False, True): ("qwen3", "Qwen3"),
    (True, False): ("mixtral", "Mixtral"),
    (True, True): ("qwen3_moe", "Qwen3Moe"),
}


def _check_expressible(model: Model) -> None:
    keys = model.to_dict()
    extras = [key for key in keys if key not in {*_PLAIN_KEYS, "gated", "traits", "moe"}]
    extras += [trait for trait in model.traits if trait != "head_qk_norm"]
    extras += [] if model.gated else ["an ungated feed-forward part"]
    moe = keys.get("moe", {})
    extras += [f"moe.{key}" for key in moe if moe[key] and key not in ("experts", "top_k", "expert_ffn")]
    if extras:
        raise InputError(
            f"No config.json is written for a model with {', '.join(extras)}. Use the model's own."
        )


def to_hf_config(model: Model, seq_len: int = 8192) -> dict[str, Any]:
    """For plain Llama, Qwen3, Mixtral and Qwen3-MoE shapes."""
    _check_expressible(model)
    model_type, title = _ARCHITECTURES[model.moe is not None, bool(model.traits)]
    config = {
        "architectures": [f"{title}ForCausalLM"],
        "model_type": model_type,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        "max_position_embeddings": seq_len,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "torch_dtype": "bfloat16",
    }
    if model.moe is None:
        return config
    config["num_experts_per_tok"] = model.moe.top_k
    if model_type == "mixtral":
        return config | {"num_local_experts": model.moe.experts, "intermediate_size": model.moe.expert_ffn}
    experts = {"num_experts": model.moe.experts, "moe_intermediate_size": model.moe.expert_ffn}
    return config | experts | {"decoder_sparse_step": 1, "norm_topk_prob": True}
