"""Jobs for torchtitan with random recipes, and small jobs like them that a CPU can train."""

import random

from jobs import job

from meshplan.catalog.models import model_named
from meshplan.errors import InputError
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.refusal import refusal
from meshplan.trainers.table import check_priceable

# One preset for each combination of blocks that the export builds.
STRUCTURES = (
    *("llama-3-8b", "qwen2.5-0.5b", "qwen3-30b-a3b", "deepseek-v2-lite", "deepseek-v3", "gpt-oss-20b"),
    *("gemma-3-27b", "llama-4-maverick", "olmo-3-7b", "glm-4.5-air", "qwen1.5-moe-a2.7b"),
)
HYBRIDS = ("qwen3-next-80b-a3b", "qwen3.5-4b")  # these need flash-linear-attention
SMALL_SEQUENCE = 256
_NO_MASTER = {"master_weights": "none", "gradients": "bf16", "optimizer_state": "bf16"}
_CHOICES = {
    "tp": (1, 1, 2),
    "cp": (1, 1, 2),
    "zero": (0, 2, 3, 3),
    "sp": (True, True, False),
    "micro_batch": (1, 2),
    "compile": (False, False, True),
    "tp_overlap": (False, False, False, True),
    "attention": (None, None, None, "flash2", "flash3", "naive"),
    "precision": ("bf16", "bf16", "bf16", "fp8", "mxfp8", "nvfp4", "fp32"),
    "document_len": (None, None, 64),
    "loss": ("plain", "fused", "chunked"),
    "cuda_graphs": ("none", "full"),
    "cp_exchange": ("all-gather", "ring"),
    "offload": ((), (), (), ("optimizer", "weights")),
    "gradient_traffic": ("fp32",),
}
_EXPERT_CHOICES = {
    "ep": (1, 2, 2, 4),
    "dispatcher": ("alltoall", "alltoall", "deepep", "hybridep"),
    "routing": ("learned", "balanced"),
    "capacity_factor": (None, None, None, 1.25),
}
_SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipe")


def small(model):
    """Four layers of the same kinds, and narrow."""
    shape = model.to_dict() | {"layers": 4, "hidden": 128, "ffn": 256, "heads": 4, "vocab": 256}
    shape |= {"kv_heads": 4 if model.mla else 2, "head_dim": 32, "mtp_layers": min(model.mtp_layers, 2)}
    shape |= {"mixers": "".join(dict.fromkeys(model.mixer_pattern))}
    shape |= {"feed_forwards": "".join(dict.fromkeys(model.feed_forward_pattern))}
    shape.pop("window_layers", None)
    if model.window:
        shape["window"] = 32
    if model.moe:
        shape["moe"] = {
            "experts": 4,
            "top_k": 2,
            "expert_ffn": 64,
            "shared_ffn": 64 * bool(model.moe.shared_ffn),
        }
    if model.mla:
        shape["mla"] = {"q_rank": 32 * bool(model.mla.q_rank), "kv_rank": 32, "nope_dim": 32, "rope_dim": 32}
        shape["mla"]["v_dim"] = 32
    if model.linear_attention:
        shape["linear_attention"] |= {"heads": 4, "head_dim": 32, "key_heads": 2, "key_dim": 32}
    return Model.parse(shape)


def shrunk(planned):
    """The same recipe and kinds of parallelism, each over two ranks."""
    data, layout = planned.to_dict(), planned.layout
    degrees = {key: min(getattr(layout, key), 2) for key in ("tp", "cp", "pp", "ep", "etp", "vpp", "shard")}
    degrees["dp"] = degrees["shard"] * min(layout.dp // layout.shard, 2)
    kept = {key: getattr(layout, key) for key in ("zero", "sp", "recompute", "schedule")}
    ends = {"first_stage_less": 0, "last_stage_less": 0}
    data["layout"] = degrees | kept | ends | {"micro_batch": min(layout.micro_batch, 2)}
    data["cluster"]["chips"] = degrees["dp"] * degrees["tp"] * degrees["cp"] * degrees["pp"]
    batch = degrees["dp"] * data["layout"]["micro_batch"] * (4 if layout.pp > 1 else 2)
    data["workload"] |= {"seq_len": SMALL_SEQUENCE, "global_batch": batch}
    if planned.workload.document_len:
        data["workload"]["document_len"] = 64
    if planned.recipe.recompute_layers:
        data["recipe"]["recompute_layers"] = 1
    return Job.parse(data | {"model": small(planned.model)})


def _drawn(draw, model, chips):
    keys = {
        key: draw.choice(values)
        for key, values in (_CHOICES | (_EXPERT_CHOICES if model.moe else {})).items()
    }
    keys |= draw.choice([{}, {}, {"optimizer_state": "bf16"}, _NO_MASTER])
    keys |= draw.choice(
        [{"recompute": each} for each in ("none", "selective", "full")] + [{"recompute_layers": 1}]
    )
    keys |= draw.choice([{}, {"pp": 2, "schedule": draw.choice(_SCHEDULES)}])
    if "pp" in keys:
        keys["vpp"] = 1 if keys["schedule"] in _SCHEDULES[:2] else 2
    dp = chips // (keys["tp"] * keys["cp"] * keys.get("pp", 1))
    keys |= {"shard": draw.choice([dp, dp, max(dp // 2, 1)]), "batch": dp * keys["micro_batch"] * 4}
    keys |= {"etp": keys["tp"]} if keys.get("ep") == 1 else {}
    return job(model, draw.choice(["h100", "b200", "b200"]), chips, 4096, framework="torchtitan", **keys)


def random_jobs(count, seed, names=STRUCTURES, chips=8):
    """Jobs that torchtitan's rules accept, the models in turn."""
    draw, found = random.Random(seed), []
    while len(found) < count:
        try:
            drawn = _drawn(draw, model_named(names[len(found) % len(names)]), chips)
            check_priceable(drawn)
        except InputError:
            continue
        found += [] if refusal(drawn, "torchtitan") else [drawn]
    return found
