"""The parts that only some of MaxText's blocks have: experts, windows, and other kinds of attention."""

from typing import Any

from meshplan.launch_files.options import Options, Settings
from meshplan.spec.model import Model
from meshplan.trainers.maxtext.blocks import BLOCKS

# By MaxText's key: our own key in that part of the model, and MaxText's default.
_MLA = {
    "q_lora_rank": ("q_rank", 0),
    "kv_lora_rank": ("kv_rank", 512),
    "qk_nope_head_dim": ("nope_dim", 128),
    "qk_rope_head_dim": ("rope_dim", 64),
    "v_head_dim": ("v_dim", 128),
}
_INDEXER = {
    "indexer_n_heads": ("heads", 64),
    "indexer_head_dim": ("head_dim", 128),
    "indexer_topk": ("top_k", 2048),
}
_GATED_DELTA = {
    "gdn_num_value_heads": ("heads", 32),
    "gdn_value_head_dim": ("head_dim", 128),
    "gdn_num_key_heads": ("key_heads", 16),
    "gdn_key_head_dim": ("key_dim", 128),
    "gdn_conv_kernel_dim": ("conv", 4),
}
_LAYER_EMBEDDING = {"vocab_size_per_layer_input": ("vocab", 0), "hidden_size_per_layer_input": ("dim", 0)}
_GEMMA4_TRAITS = {"share_kv_projections": "keys_as_values", "use_double_wide_mlp": "double_shared_kv_ffn"}
PART_KEYS = (
    *_MLA,
    *_INDEXER,
    *_GATED_DELTA,
    *_LAYER_EMBEDDING,
    *_GEMMA4_TRAITS,
    *("num_experts", "num_experts_per_tok", "base_moe_mlp_dim", "first_num_dense_layers", "shared_experts"),
    *("interleave_moe_layer_step", "sliding_window_size", "chunk_attn_window_size", "use_indexer"),
    *("global_head_dim", "global_num_kv_heads", "num_kv_shared_layers", "trainable_position_size"),
)
_NO_WINDOW = 2**24  # no sequence is longer


def _settings_of(part: object, table: dict[str, tuple[str, int]]) -> Settings:
    return {key: getattr(part, name) for key, (name, _) in table.items()} if part else {}


def _window_key(block: str) -> str:
    return "chunk_attn_window_size" if block == "llama4" else "sliding_window_size"


def _expert_settings(model: Model, block: str) -> Settings:
    moe = model.moe
    if moe is None:
        return {}
    # Gemma 4's one shared expert is a dense feed-forward part, of that width.
    dense_width = moe.shared_ffn if block == "gemma4" else model.ffn if moe.dense_layers else moe.expert_ffn
    shared = 1 if block == "gemma4" else moe.shared_ffn // moe.expert_ffn
    return {
        "num_experts": moe.experts,
        "num_experts_per_tok": moe.top_k,
        "base_moe_mlp_dim": moe.expert_ffn,
        "base_mlp_dim": dense_width,
        "shared_experts": shared if BLOCKS[block].shared_experts else None,
        "first_num_dense_layers": moe.dense_layers if block == "deepseek" else None,
        "interleave_moe_layer_step": (2 if moe.dense_layers else 1) if block == "llama4" else None,
    }


def _gemma4_settings(model: Model) -> Settings:
    """Its plain keys describe the window layers, where a `Model`'s describe the full ones."""
    windows = model.window_attention or model
    return {
        "base_num_kv_heads": windows.kv_heads,
        "head_dim": windows.head_dim,
        "global_num_kv_heads": model.kv_heads,
        "global_head_dim": model.head_dim,
        **{key: trait in model.traits for key, trait in _GEMMA4_TRAITS.items()},
        **_settings_of(model.layer_embedding, _LAYER_EMBEDDING),
        "num_kv_shared_layers": model.shared_kv_layers or None,
    }


def part_settings(model: Model, block: str) -> Settings:
    settings = _expert_settings(model, block)
    if "W" in BLOCKS[block].cycle:
        settings[_window_key(block)] = model.window or _NO_WINDOW
    if "L" in BLOCKS[block].cycle:
        settings |= _settings_of(model.linear_attention, _GATED_DELTA) | {"partial_rotary_factor": 0.25}
    if block == "deepseek":
        settings |= {"attention_type": "mla", "rope_type": "yarn", **_settings_of(model.mla, _MLA)}
        settings |= {"use_indexer": True if model.sparse else None, **_settings_of(model.sparse, _INDEXER)}
    if block.startswith("gemma4"):
        settings |= _gemma4_settings(model)
    settings["scan_layers"] = False if block == "gemma4_small" else None  # its layers share keys and values
    settings["nope_layer_interval"] = len(BLOCKS[block].cycle) if block == "llama4" else None
    settings["trainable_position_size"] = model.positions if block == "gpt3" else None
    return settings


def _read_experts(options: Options, block: str, shape: dict[str, Any]) -> dict[str, Any]:
    kind = BLOCKS[block].experts
    if kind == "never" or (kind == "optional" and (options.whole("num_experts") or 1) == 1):
        return {}
    width = max(options.whole("base_moe_mlp_dim", least=-1) or 0, 0) or shape["ffn"]
    moe = {
        "experts": options.count("num_experts"),
        "top_k": options.whole("num_experts_per_tok") or 1,
        "expert_ffn": width,
    }
    if BLOCKS[block].shared_experts:
        shared = options.whole("shared_experts", least=0) or 0
        moe["shared_ffn"] = shared * (shape["ffn"] if block == "gemma4" else width)
    if block == "deepseek":
        moe["dense_layers"] = options.whole("first_num_dense_layers", least=0) or 0
    if block == "llama4" and (step := options.whole("interleave_moe_layer_step") or 1) > 1:
        dense_layers = shape["layers"] - shape["layers"] // step
        return {"moe": moe | {"dense_layers": dense_layers}, "feed_forwards": "D" * min(step - 1, 64) + "E"}
    return {"moe": moe}


def _read_gemma4(options: Options, shape: dict[str, Any]) -> dict[str, Any]:
    traits = [trait for key, trait in _GEMMA4_TRAITS.items() if options.truth(key)]
    embedding = options.numbers(_LAYER_EMBEDDING)
    return {
        "window_attention": {key: shape[key] for key in ("heads", "kv_heads", "head_dim")},
        "kv_heads": options.whole("global_num_kv_heads", least=0) or shape["kv_heads"],
        "head_dim": options.whole("global_head_dim", least=0) or shape["head_dim"],
        "traits": (*shape["traits"], *traits, *(("branch_norms", "router_scales") if "moe" in shape else ())),
        "layer_embedding": embedding if embedding["dim"] else None,
        "shared_kv_layers": options.whole("num_kv_shared_layers", least=0) or 0,
    }


def read_parts(options: Options, block: str, shape: dict[str, Any]) -> dict[str, Any]:
    """The keys of a `Model`: `shape` with the block's own parts."""
    shape = shape | _read_experts(options, block, shape)
    cycle = "WWWWA" if options.peek("model_name") == "gemma4-e2b" else BLOCKS[block].cycle
    window = options.whole(_window_key(block), least=0) if "W" in cycle else None
    if window and window < _NO_WINDOW:
        shape |= {"window": window, "mixers": cycle[: shape["layers"]]}
    if "L" in cycle:
        shape |= {"linear_attention": options.numbers(_GATED_DELTA), "mixers": cycle}
    if block == "deepseek":
        shape["mla"] = options.numbers(_MLA)
        if options.truth("use_indexer"):
            shape |= {"sparse": options.numbers(_INDEXER), "mixers": "S"}
    if block == "gpt3":
        shape["positions"] = max(options.whole("trainable_position_size", least=-1) or 0, 0) or None
    return shape | (_read_gemma4(options, shape) if block.startswith("gemma4") else {})
