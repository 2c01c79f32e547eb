"""The defaults that a model's keys give one another, and the rules between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from meshplan.errors import shown
from meshplan.spec.base import divisors
from meshplan.spec.patterns import FEED_FORWARDS, MIXERS, repeated

if TYPE_CHECKING:
    from meshplan.spec.model import Model

# The mixers that each key describes: they need it, and it needs one of them.
MIXERS_OF = {
    "window": "WCH",
    "linear_attention": "L",
    "mamba": "MP",
    "mamba1": "B",
    "gated_conv": "G",
    "sparse": "SRC",
}
# Keys and traits that mean nothing without one of these others.
NEEDS = {
    name: tuple(needed.split())
    for needed, names in {
        "window": "window_attention chunked_window compressed window_sinks",
        "shared_kv_layers": "double_shared_kv_ffn",
        "mamba mamba1": "mamba_bias mamba_conv_bias",
        "mamba": "mamba_in_bias mamba_out_bias no_mamba_norm",
        "gated_conv": "gated_conv_bias",
        "short_conv": "dynamic_conv",
        "head_qk_norm full_qk_norm": "qk_norm_bias",
        "residual_streams": "stream_rank unmixed_streams",
        "moe": "expert_bias router_bias router_scales shared_expert_gate branch_norms latent_norm dense_mtp",
    }.items()
    for name in names.split()
}
_PLAIN_ONLY = (
    *("head_qk_norm", "full_qk_norm", "keys_as_values", "chunked_window", "gate_projection", "head_gate"),
    *("window_sinks", "token_sinks", "query_scales", "dynamic_conv"),
    *("window_attention", "relative", "shared_kv_layers", "value_dim"),
)
_EXCLUDES = {
    "mla": _PLAIN_ONLY,
    "compressed": (*_PLAIN_ONLY, "sinks", "mla", "qkv_bias", "out_bias", "attention_gate"),
    "attention_gate": ("gate_projection", "head_gate"),
    "gate_projection": ("head_gate",),
    "attention_residuals": ("residual_queries",),
    "stream_rank": ("unmixed_streams",),
    "value_dim": ("keys_as_values",),
    "head_vocab": ("tied",),
    "head_qk_norm": ("full_qk_norm",),
    "weightless_norms": ("norm_bias", "post_norms", "shared_norm", "embedding_norm"),
}


def defaults(model: Model) -> Iterator[tuple[str, Any]]:
    """The omitted keys whose values follow from others."""
    given, moe = model.model_fields_set, model.moe
    _check_letters("mixers", model.mixers, MIXERS, model.layers)
    _check_letters("feed_forwards", model.feed_forwards, FEED_FORWARDS, model.layers)
    if "kv_heads" not in given:
        yield "kv_heads", 1 if model.compressed else model.heads
    if "head_dim" not in given:
        if not model.mla and model.hidden % model.heads:
            raise ValueError(
                f"head_dim is missing, and {model.heads} heads do not divide hidden {model.hidden}. Add it."
            )
        yield "head_dim", model.mla.v_dim if model.mla else model.hidden // model.heads
    if model.window and "window_layers" not in given:
        yield "window_layers", _window_layers(repeated(model.mixers or "W", model.layers))
    if moe and model.feed_forwards and "dense_layers" not in moe.model_fields_set:
        sparse_layers = model.feed_forward_pattern.count("E")
        yield "moe", moe.model_copy(update={"dense_layers": model.layers - sparse_layers})
    if "ffn" not in given:
        if not moe or "D" in model.feed_forward_pattern:
            raise ValueError("ffn is missing. Add the feed-forward width of the dense layers.")
        yield "ffn", moe.expert_ffn


def check_model(model: Model) -> None:
    """Raise ValueError unless the keys agree with one another."""
    _check_heads(model)
    _check_mixers(model)
    _check_experts(model)
    _check_combinations(model)


def _window_layers(mixers: str) -> int:
    return sum(map(mixers.count, MIXERS_OF["window"]))


def _check_letters(key: str, unit: str | None, letters: dict[str, str], layers: int) -> None:
    if unit is None:
        return
    if not unit or set(unit) - set(letters):
        legend = ", ".join(f"{letter} ({meaning})" for letter, meaning in letters.items())
        raise ValueError(f"{key} is {shown(unit)}. Write one letter for each layer: {legend}.")
    if len(unit) > layers:
        raise ValueError(f"{key} has {len(unit)} letters for {layers} layers. Shorten it, or raise layers.")


def _check_heads(model: Model) -> None:
    local, linear, mamba = model.window_attention, model.linear_attention, model.mamba
    for key, groups, heads in (
        ("kv_heads", model.kv_heads, model.heads),
        ("window_attention.kv_heads", local and local.kv_heads, local and local.heads),
        ("linear_attention.key_heads", linear and linear.key_heads, linear and linear.heads),
        ("mamba.groups", mamba and mamba.groups, mamba and mamba.heads),
        ("compressed.out_groups", model.compressed and model.compressed.out_groups, model.heads),
    ):
        if groups and heads and heads % groups:
            raise ValueError(
                f"{key} is {groups}, which does not divide the {heads} heads. "
                f"Use one of {', '.join(map(str, divisors(heads)))}."
            )


def _check_mixers(model: Model) -> None:
    if model.window_layers > model.layers:
        raise ValueError(f"window_layers is {model.window_layers}, but layers is {model.layers}. Lower it.")
    if model.window_layers and not model.window:
        raise ValueError(f"window_layers is {model.window_layers}, but window is missing. Add its tokens.")
    mixers = model.mixer_pattern
    kinds = set(mixers)
    for key, letters in MIXERS_OF.items():
        used = kinds.intersection(letters)
        if used and not getattr(model, key):
            raise ValueError(f"mixers has {min(used)} ({MIXERS[min(used)]}), but {key} is missing. Add it.")
        # `window_layers: 0` is a plain way to switch a window off.
        if getattr(model, key) and not used and (key != "window" or model.mixers):
            raise ValueError(f"{key} is given, but no layer uses it. Put {letters[0]} in mixers, or drop it.")
    if model.window_layers != _window_layers(mixers):
        raise ValueError(
            f"window_layers is {model.window_layers}, but mixers gives {_window_layers(mixers)} layers "
            "a window. Leave window_layers out."
        )
    if kinds & set("CH") and not model.compressed:
        raise ValueError("mixers has compressed attention, but compressed is missing. Add it.")
    if model.compressed and (kinds & set("ASRP") or model.kv_heads > 1):
        raise ValueError("compressed attention has kv_heads 1, and only W, C and H layers. Change them.")
    if model.shared_kv_layers > model.layers:
        raise ValueError(
            f"shared_kv_layers is {model.shared_kv_layers}, but layers is {model.layers}. Lower it."
        )
    if "-" in kinds and ("-", "-") in zip(mixers, model.feed_forward_pattern, strict=True):
        raise ValueError("mixers and feed_forwards both have - for one layer. Give it a part, or drop it.")


def _check_experts(model: Model) -> None:
    moe, sparse_layers = model.moe, model.feed_forward_pattern.count("E")
    if moe is None:
        if sparse_layers:
            raise ValueError("feed_forwards has E (experts), but moe is missing. Add it.")
        return
    if moe.top_k > moe.experts:
        raise ValueError(f"moe.top_k is {moe.top_k}, but there are {moe.experts} experts. Lower it.")
    if not sparse_layers:
        raise ValueError(
            f"moe.dense_layers is {moe.dense_layers}, so none of the {model.layers} layers has experts. "
            "Lower it, or leave moe out."
        )
    if moe.dense_layers != model.layers - sparse_layers:
        raise ValueError(
            f"moe.dense_layers is {moe.dense_layers}, but feed_forwards has "
            f"{model.layers - sparse_layers} layers without experts. Leave dense_layers out."
        )
    if "latent_norm" in model.traits and not moe.latent:
        raise ValueError("traits has latent_norm, but moe.latent is missing. Add it, or drop the trait.")


def _check_combinations(model: Model) -> None:
    present = {key for key, value in model.__dict__.items() if value}.union(model.traits)
    for name in sorted(present.intersection(NEEDS)):
        if present.isdisjoint(NEEDS[name]):
            raise ValueError(f"{name} needs {NEEDS[name][0]}, which is missing. Add it, or drop {name}.")
    for name in sorted(present.intersection(_EXCLUDES)):
        if clash := present.intersection(_EXCLUDES[name]):
            raise ValueError(f"{name} cannot be combined with {min(clash)}. Drop one of them.")
