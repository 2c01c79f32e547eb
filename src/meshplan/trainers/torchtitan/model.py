"""The Python module that gives torchtitan a model, and the configurations that torchtitan ships."""

import ast
import re
import warnings
from pathlib import Path
from pprint import pformat
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.models import lost_in
from meshplan.spec.model import Model

_TEMPLATE = Path(__file__).with_name("config.tmpl")
_KEYS = ("layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied", "moe", "mla")
_MODEL = re.compile(r"^MODEL = (\{.{0,5000}?\})$", re.MULTILINE | re.DOTALL)

_TP, _EP = "parallelism.tensor_parallel_degree", "parallelism.expert_parallel_degree"
_LOOPED = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B", "training.disable_cuda_graphs": ""}
_COMPILED = {
    f"compile.{prefix}{name}": value
    for prefix, value in (("", ""), ("no_", None))
    for name in ("enable", "enable_async_tensor_parallel")
}
# Each configuration's preset, local batch, sequence length, recomputation and further settings.
SHIPPED: dict[str, tuple[str | None, int, int, str, dict[str, Any]]] = {
    "llama3_8b": ("llama-3.1-8b", 1, 8192, "selective", {}),
    "llama3_70b": ("llama-3.1-70b", 8, 8192, "full", {_TP: 8}),
    "llama3_405b": ("llama-3.1-405b", 2, 8192, "full", {_TP: 8, "float8": "", **_COMPILED}),
    "qwen3_0_6b": ("qwen3-0.6b", 4, 4096, "selective", {}),
    "qwen3_1_7b": (None, 4, 4096, "selective", {}),
    "qwen3_14b": (None, 4, 4096, "full", {}),
    "qwen3_32b": ("qwen3-32b", 2, 4096, "full", {}),
    "qwen3_30b_a3b": ("qwen3-30b-a3b", 2, 4096, "full", {}),
    "deepseek_v3_16b": ("deepseek-v2-lite", 4, 4096, "selective", {_EP: 8, **_LOOPED}),
    "deepseek_v3_671b": ("deepseek-v3", 4, 4096, "selective", {_EP: 2, **_LOOPED}),
    "deepseek_v3_671b_float8": ("deepseek-v3", 4, 4096, "selective", {_EP: 2, "float8": "", **_LOOPED}),
    "gpt_oss_20b": ("gpt-oss-20b", 1, 8192, "full", {}),
    "gpt_oss_120b": ("gpt-oss-120b", 1, 8192, "full", {}),
}


def _shape(model: Model) -> dict[str, Any]:
    shape = {key: value for key, value in model.to_dict().items() if key in _KEYS}
    if model.moe:
        shape["moe"] = {
            key: value for key, value in shape["moe"].items() if key not in ("latent", "scored_shared")
        }
    if model.mla:
        return shape | ({"mtp_layers": model.mtp_layers} if model.mtp_layers else {})
    return shape | {"traits": [trait for trait in model.traits if trait in ("qkv_bias", "head_qk_norm")]}


def lacks(model: Model, seq_len: int | None) -> list[str]:
    return lost_in(model, Model.parse(_shape(model)), seq_len)


def config_module(model: Model, *, float8: bool) -> str:
    entries = "".join(
        f"    {key!r}: {pformat(value, width=200, sort_dicts=False)},\n"
        for key, value in _shape(model).items()
    )
    text = _TEMPLATE.read_text(encoding="utf-8")
    return text.replace("@MODEL@", "{\n" + entries.replace("'", '"') + "}").replace("@FLOAT8@", str(float8))


def read_module(text: str, name: str) -> tuple[Model, bool] | None:
    """The model and whether it is in fp8, if the module is one of ours. It is parsed, never imported."""
    found = _MODEL.search(text)
    if found is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            shape = ast.literal_eval(found[1])
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"MODEL in {name} is not plain data. Write its values out, or pass --model."
        ) from None
    return Model.parse(shape, at="MODEL"), bool(re.search(r"^FLOAT8 = True\b", text, re.MULTILINE))
