"""The models and configurations that torchtitan ships, in models/*/__init__.py and config_registry.py."""

import re
from dataclasses import dataclass, field
from typing import Any

from meshplan.catalog.models import model_named
from meshplan.spec.model import Model

_PRESETS = {
    **{f"llama2_{size}b": f"llama-2-{size}b" for size in (7, 13, 70)},
    **{f"llama3_{size}b": f"llama-3.1-{size}b" for size in (8, 70, 405)},
    **{f"llama3_{size}b": f"llama-3.2-{size}b" for size in (1, 3)},
    **{f"qwen3_{size}b".replace(".", "_"): f"qwen3-{size}b" for size in (0.6, 1.7, 4, 8, 14, 32)},
    **{f"gpt_oss_{size}b": f"gpt-oss-{size}b" for size in (20, 120)},
    "qwen3_30b_a3b": "qwen3-30b-a3b",
    "qwen3_235b_a22b": "qwen3-235b-a22b",
    "deepseek_v3_16b": "deepseek-v2-lite",
    "deepseek_v3_236b": "deepseek-v2",
    "deepseek_v3_671b": "deepseek-v3",
    "llama4_17bx16e": "llama-4-scout",
    "llama4_17bx128e": "llama-4-maverick",
}


def shipped_model(name: str) -> Model | None:
    """`name` is a family and its flavor, with or without an ending that chooses the attention."""
    name = re.sub(r"[.-]", "_", name.lower())
    preset = _PRESETS.get(re.sub(r"_(flex|varlen|irope)(_attn)?$", "", name))
    return model_named(preset).model_copy(update={"mtp_layers": 0}) if preset else None


def toml_backend(name: str) -> str | None:
    """The attention of a flavor, in the releases that read TOML. None is torch's own causal kernel."""
    if "varlen" in name:
        return "varlen"
    return "flex" if re.search(r"^(deepseek_v3|gpt_oss)|flex|irope", name) else None


@dataclass(frozen=True)
class Configuration:
    model: str
    options: dict[str, Any]  # by the names of releases.py
    switches: dict[str, Any] = field(default_factory=dict)  # keys of CodeSwitches

    def but(self, switches: dict[str, Any], **options: Any) -> "Configuration":
        return Configuration(self.model, self.options | options, self.switches | switches)


def _plain(model: str, local_batch: int, seq_len: int, recompute: str, **more: Any) -> Configuration:
    return Configuration(
        model, {"local_batch": local_batch, "seq_len": seq_len, "recompute": recompute, **more}
    )


_LOSS_COMPILED = {"compile": True, "compiled_parts": "loss", "schedule": "Interleaved1F1B", "no_graphs": True}
_FLOAT8, _VARLEN = {"quantization": "float8"}, {"attention": "varlen"}
_LLAMA = _plain("llama3_8b", 1, 8192, "selective")
_SMALL_DEEPSEEK = _plain("deepseek_v3_16b", 4, 4096, "selective", ep=8, **_LOSS_COMPILED)
_DEEPSEEK = _plain("deepseek_v3_671b", 4, 4096, "selective", ep=2, **_LOSS_COMPILED)
_QWEN_SFT = _plain("qwen3_8b", 1, 2048, "selective").but(_VARLEN)
_MODEL_COMPILED = {"compile": True, "compiled_parts": "model"}

SHIPPED = {
    "llama3_8b": _LLAMA,
    "llama3_8b_mxfp8": _LLAMA.but({"quantization": "mxfp8"}, **_MODEL_COMPILED),
    "llama3_70b": _plain("llama3_70b", 8, 8192, "full", tp=8),
    "llama3_405b": _plain("llama3_405b", 2, 8192, "full", tp=8).but(_FLOAT8, compile=True, async_tp=True),
    "qwen3_0_6b": _plain("qwen3_0_6b", 4, 4096, "selective"),
    "qwen3_1_7b": _plain("qwen3_1_7b", 4, 4096, "selective"),
    "sft_qwen3_8b_math": _QWEN_SFT,
    "qwen3_14b": _plain("qwen3_14b", 4, 4096, "full"),
    "qwen3_32b": _plain("qwen3_32b", 2, 4096, "full"),
    "qwen3_30b_a3b": _plain("qwen3_30b_a3b", 2, 4096, "full"),
    "deepseek_v3_16b": _SMALL_DEEPSEEK,
    "deepseek_v3_16b_hybridep": _SMALL_DEEPSEEK.but(
        {"comm_backend": "hybridep", "non_blocking_capacity_factor": 1.0}, no_graphs=False
    ),
    "deepseek_v3_671b": _DEEPSEEK,
    "deepseek_v3_671b_float8": _DEEPSEEK.but(_FLOAT8),
    "gpt_oss_20b": _plain("gpt_oss_20b", 1, 8192, "full").but(_VARLEN),
    "gpt_oss_120b": _plain("gpt_oss_120b", 1, 8192, "full").but(_VARLEN),
}
