"""The config.json from which transformers builds a model that has no weights yet."""

from contextlib import suppress
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.models import shape_of
from meshplan.readers.hf_config import to_hf_config
from meshplan.readers.models import model_from_config
from meshplan.spec.model import Model

_LAYER_TYPES = {"A": "full_attention", "W": "sliding_attention"}


def _usual_keys(model: Model, seq_len: int) -> dict[str, Any]:
    """The names that most families share. What a family has always, such as its norms, needs no key."""
    keys: dict[str, Any] = {
        "model_type": model.family,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_attention_heads": model.heads,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        "max_position_embeddings": model.positions or seq_len,
        "pad_token_id": None,
    }
    if mla := model.mla:
        keys |= {
            "num_key_value_heads": model.heads,
            "q_lora_rank": mla.q_rank or None,
            "v_head_dim": mla.v_dim,
        }
        keys |= {
            "kv_lora_rank": mla.kv_rank,
            "qk_nope_head_dim": mla.nope_dim,
            "qk_rope_head_dim": mla.rope_dim,
        }
    elif model.family not in ("falcon", "gpt2", "gpt_neox", "opt", "bloom", "mpt"):
        keys |= {"num_key_value_heads": model.kv_heads, "head_dim": model.head_dim}
    if model.window or model.family == "mistral":
        keys["sliding_window"] = model.window
    if set(model.mixer_pattern) == set(_LAYER_TYPES):
        keys["layer_types"] = [_LAYER_TYPES[letter] for letter in model.mixer_pattern]
    if moe := model.moe:
        keys |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), moe.experts)
        keys |= {"num_experts_per_tok": moe.top_k, "moe_intermediate_size": moe.expert_ffn}
        keys |= {
            "first_k_dense_replace": moe.dense_layers,
            "n_shared_experts": moe.shared_ffn // moe.expert_ffn,
        }
        keys |= {"shared_expert_intermediate_size": moe.shared_ffn}
        keys |= {} if moe.dense_layers else {"intermediate_size": moe.expert_ffn}
    return keys


def config_of(model: Model, seq_len: int = 8192) -> dict[str, Any] | None:
    """The config in the model's own family, if that reads back as the same shape. Else a generic one."""
    plain = None
    with suppress(InputError):
        plain = to_hf_config(model, seq_len)
    if model.family and model.family != (plain or {}).get("model_type"):
        with suppress(InputError):
            own = _usual_keys(model, seq_len)
            if shape_of(model_from_config(own, "model")) == shape_of(model):
                return own
    return plain


def family_of(model: Model) -> str | None:
    """The `model_type` that an export runs."""
    return model.family or (config_of(model) or {}).get("model_type")
