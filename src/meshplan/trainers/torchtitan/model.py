"""The Python module that gives torchtitan a model. It is put together from the files in templates/."""

import ast
import re
import warnings
from pathlib import Path
from pprint import pformat
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.models import lost_in
from meshplan.spec.model import Model
from meshplan.spec.patterns import shortest_unit

_TEMPLATES = Path(__file__).with_name("templates")
_KEYS = ("layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied", "mtp_layers")
_MOE_KEYS = ("experts", "top_k", "expert_ffn", "shared_ffn", "dense_layers")

# By template of attention: the traits that it always has, and those that it can have.
_TRAITS = {
    "grouped": (
        (),
        ("qkv_bias", "head_qk_norm", "full_qk_norm", "post_norms", "chunked_window", "shared_expert_gate"),
    ),
    "latent": ((), ("post_norms", "shared_expert_gate")),
    "sinks": (("sinks", "qkv_bias", "out_bias", "expert_bias"), ("router_bias",)),
    "linear": (("attention_gate", "head_qk_norm"), ("shared_expert_gate",)),
}


def _attention_of(model: Model) -> str:
    if model.mla:
        return "latent"
    if model.linear_attention and model.linear_attention.kind == "gated_delta" and "A" in model.mixer_pattern:
        return "linear"
    return "sinks" if "sinks" in model.traits and set(model.feed_forward_pattern) == {"E"} else "grouped"


def _shape(model: Model) -> dict[str, Any]:
    """As much of the model as the templates can build."""
    whole, kind = model.to_dict(), _attention_of(model)
    windows = kind in ("grouped", "sinks") and "W" in model.mixer_pattern
    windows &= not model.mtp_layers or model.mixer_pattern.endswith("A")
    mixers = "AL" if kind == "linear" else "AW" if windows else "A"
    always, optional = _TRAITS[kind]
    traits = {*always, *set(optional).intersection(model.traits)} - (set() if windows else {"chunked_window"})
    kept = [*_KEYS, *{"latent": ["mla"], "linear": ["linear_attention"]}.get(kind, []), *["window"] * windows]
    shape: dict[str, Any] = {key: whole[key] for key in kept if key in whole} | {
        "traits": sorted(traits),
        "mixers": shortest_unit(re.sub(f"[^{mixers}]", "A", model.mixer_pattern)),
        "feed_forwards": shortest_unit(model.feed_forward_pattern.replace("-", "D")),
    }
    if model.moe:
        shape["moe"] = {key: whole["moe"][key] for key in _MOE_KEYS}
        shape["moe"]["dense_layers"] = model.layers - model.feed_forward_pattern.count("E")
    return shape


def lacks(model: Model, seq_len: int | None) -> list[str]:
    return lost_in(model, Model.parse(_shape(model)), seq_len)


def _literal(values: dict[str, Any]) -> str:
    lines = (
        f"    {key!r}: {pformat(value, width=200, sort_dicts=False)},\n" for key, value in values.items()
    )
    return "{\n" + "".join(lines).replace("'", '"') + "}"


def config_module(model: Model, switches: dict[str, Any]) -> str:
    start, attention, *rest = (
        (_TEMPLATES / f"{name}.tmpl").read_text(encoding="utf-8")
        for name in ("start", _attention_of(model), "decoder", "trainer")
    )
    imports, _, attention = attention.partition("\n\n\n")
    fields = {"IMPORTS": imports, "MODEL": _literal(_shape(model)), "RECIPE": _literal(switches)}
    return "\n\n".join([re.sub(r"@([A-Z]+)@", lambda found: fields[found[1]], start), attention, *rest])


def _constant(name: str, text: str, file: str) -> dict[str, Any] | None:
    found = re.search(rf"^{name} = (\{{.{{0,9000}}?\}})$", text, re.MULTILINE | re.DOTALL)
    if found is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return dict(ast.literal_eval(found[1]))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{name} in {file} is not plain data. Write its values out.") from None


def read_module(text: str, file: str) -> tuple[Model, dict[str, Any]] | None:
    """The model and its switches, if the module is one of ours. It is parsed, never imported."""
    shape = _constant("MODEL", text, file)
    if shape is None:
        return None
    model, switches = Model.parse(shape, at="MODEL"), _constant("RECIPE", text, file)
    if switches is None:  # the first version of the module had one switch
        float8 = re.search(r"^FLOAT8 = True\b", text, re.MULTILINE)
        switches = {"quantization": "float8" if float8 else None, "chunked_loss": not model.mtp_layers}
    return model, switches
