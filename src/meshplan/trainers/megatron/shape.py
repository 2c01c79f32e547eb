"""A model's shape as Megatron's flags."""

from itertools import groupby

from meshplan.launch_files.options import Settings
from meshplan.spec.model import Model
from meshplan.spec.patterns import shortest_unit
from meshplan.trainers.megatron.hybrids import hybrid_settings

TRAIT_FLAGS = {
    "--add-qkv-bias": "qkv_bias",
    "--attention-output-gate": "attention_gate",
    "--moe-shared-expert-gate": "shared_expert_gate",
}
# Each flag's key, and Megatron's default for it.
MLA_FLAGS = {
    "--q-lora-rank": ("q_rank", 0),
    "--kv-lora-rank": ("kv_rank", 32),
    "--qk-head-dim": ("nope_dim", 128),
    "--qk-pos-emb-head-dim": ("rope_dim", 64),
    "--v-head-dim": ("v_dim", 128),
}
LINEAR_FLAGS = {
    "--linear-num-value-heads": ("heads", 32),
    "--linear-value-head-dim": ("head_dim", 128),
    "--linear-num-key-heads": ("key_heads", 16),
    "--linear-key-head-dim": ("key_dim", 128),
    "--linear-conv-kernel-dim": ("conv", 4),
}
INDEXER_FLAGS = {
    "--dsa-indexer-n-heads": "heads",
    "--dsa-indexer-head-dim": "head_dim",
    "--dsa-indexer-topk": "top_k",
}
# The export's own module, from layers.tmpl.
LAYERS_MODULE = "meshplan_layers"


def has_idle_chunks(model: Model, seq_len: int) -> bool:
    """Megatron has no chunked attention, but a sequence within one chunk needs none."""
    return "chunked_window" in model.traits and seq_len <= (model.window or 0)


def _pattern_text(pattern: str, letter: str) -> str:
    unit = shortest_unit(pattern)
    if unit == letter * (len(unit) - 1) + "A":  # only a plain number also covers multi-token prediction
        return str(len(unit))
    unit = unit if len(pattern) % len(unit) == 0 else pattern
    runs = "+".join(f"[{int(kind == letter)}]*{len(list(run))}" for kind, run in groupby(unit))
    return runs if unit == pattern else f"({runs})*{len(pattern) // len(unit)}"


def _sparse_settings(model: Model) -> Settings:
    """The first layers each run the indexer. After them every Nth does, and the others reuse its top-k."""
    if model.sparse is None or model.mla is None:
        return {}
    first, _, rest = model.mixer_pattern.partition("R")
    reuses = "R" in model.mixer_pattern
    return {
        "--experimental-attention-variant": "dsa",
        **{flag: getattr(model.sparse, key) for flag, key in INDEXER_FLAGS.items()},
        "--dsa-indexer-skip-topk-offset": reuses and len(first),
        "--dsa-indexer-topk-freq": reuses and len(rest.partition("S")[0]) + 2,
        "--dsa-indexer-loss-coeff": 0.001,
        "--dsa-indexer-use-sparse-loss": True,
        "--dsa-kernel-backend": "tilelang",  # or else it computes, and keeps, all the scores
    }


def own_layer(model: Model) -> str | None:
    """The function of the export's module that builds the model's layers, if Megatron's flags cannot."""
    if model.mtp_layers and (model.sparse or model.linear_attention):
        return "with_prediction"
    uniform = len(set(model.feed_forward_pattern)) == 1 and set(model.mixer_pattern) <= set("AW")
    if not uniform or model.mla or "norm_bias" in model.traits:
        return None
    if "post_norms" in model.traits:
        return None if model.moe or "out_bias" in model.traits else "post_norms"
    return "full_qk_norm" if "full_qk_norm" in model.traits else None


def _attention_settings(model: Model, seq_len: int) -> Settings:
    mixers, grouped = model.mixer_pattern, model.kv_heads != model.heads
    settings: Settings = {
        "--qk-layernorm": bool({"head_qk_norm", "full_qk_norm"} & set(model.traits) or model.mla)
    }
    if model.mla:
        settings["--multi-latent-attention"] = True
        settings |= {flag: getattr(model.mla, key) for flag, (key, _) in MLA_FLAGS.items()}
        settings["--q-lora-rank"] = model.mla.q_rank or None
    else:
        settings |= {"--group-query-attention": grouped, "--num-query-groups": grouped and model.kv_heads}
        settings["--kv-channels"] = model.head_dim
    if model.window and "W" in mixers and not has_idle_chunks(model, seq_len):
        settings["--window-size"] = f"{model.window - 1},0"  # the keys before the query itself
        settings["--window-attn-skip-freq"] = set(mixers) != {"W"} and _pattern_text(mixers, "W")
    if model.linear_attention:
        settings["--experimental-attention-variant"] = "gated_delta_net"
        settings["--linear-attention-freq"] = _pattern_text(mixers, "L")
        settings |= {flag: getattr(model.linear_attention, key) for flag, (key, _) in LINEAR_FLAGS.items()}
    return settings | _sparse_settings(model) | {"--softmax-type": "sinks" in model.traits and "learnable"}


def shape_settings(model: Model, seq_len: int) -> Settings:
    settings: Settings = {
        "--num-layers": model.layers,
        "--hidden-size": model.hidden,
        "--ffn-hidden-size": model.ffn,
        "--num-attention-heads": model.heads,
        **_attention_settings(model, seq_len),
        "--vocab-size": model.vocab,
        "--untie-embeddings-and-output-weights": not model.tied,
        "--swiglu": model.gated,
        "--normalization": "LayerNorm" if "norm_bias" in model.traits else "RMSNorm",
        "--disable-bias-linear": "out_bias" not in model.traits,
        **{flag: trait in model.traits for flag, trait in TRAIT_FLAGS.items()},
        "--position-embedding-type": "learned_absolute" if model.positions else "rope",
        "--max-position-embeddings": max(model.positions or 0, seq_len),
        "--mtp-num-layers": model.mtp_layers or None,
        "--spec": (layer := own_layer(model)) and (LAYERS_MODULE, layer),
        **hybrid_settings(model),
    }
    if moe := model.moe:
        settings |= {
            "--num-experts": moe.experts,
            "--moe-router-topk": moe.top_k,
            "--moe-router-pre-softmax": moe.top_k == 1,  # Megatron insists, or the router gets no gradient
            "--moe-ffn-hidden-size": moe.expert_ffn,
            "--moe-shared-expert-intermediate-size": moe.shared_ffn or None,
            "--moe-latent-size": moe.latent,
        }
        if moe.dense_layers and not model.mamba:
            settings["--moe-layer-freq"] = _pattern_text(model.feed_forward_pattern, "E")
    return {flag: value for flag, value in settings.items() if value is not None and value is not False}
