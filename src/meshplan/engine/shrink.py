"""A job small enough for a laptop, with the same kinds of parallelism. Importable without torch."""

from typing import Any

from meshplan.engine.support import check_model
from meshplan.spec.job import Job
from meshplan.spec.model import Model

_SEQ_LEN = 64


def shrink(job: Job) -> Job:
    """Every degree above one becomes two. The schedule, sharding stage and recomputation stay."""
    check_model(job.model)
    layout = job.layout
    small = {
        key: min(getattr(layout, key), 2) for key in ("tp", "cp", "pp", "vpp", "ep", "etp", "micro_batch")
    }
    shard = min(layout.shard, 2) if layout.zero else 1
    dp = shard * min(layout.dp // (layout.shard if layout.zero else 1), 2)
    # Experts that were spread over many data-parallel ranks may need more than two of them.
    needed = max(small["ep"] * small["etp"] // (dp * small["tp"] * small["cp"]), 1)
    small |= {"dp": dp * needed, "shard": shard * (needed if shard > 1 else 1)}
    if needed > 1 and layout.dp == 1:
        small |= {"dp": 1, "cp" if layout.cp > 1 else "tp": 2 * needed}
    chunks = small["pp"] * small["vpp"]
    microbatches = min(job.microbatches, 2) if chunks == 1 else 4
    kept = {"zero": layout.zero, "sp": layout.sp, "recompute": layout.recompute, "schedule": layout.schedule}
    return Job.parse(
        {
            "id": job.id,
            "model": _small_model(job.model, max(chunks, 2)),
            "cluster": {
                "hardware": job.cluster.hardware,
                "chips": small["dp"] * small["tp"] * small["cp"] * small["pp"],
            },
            "workload": {
                "seq_len": _SEQ_LEN,
                "global_batch": small["dp"] * small["micro_batch"] * microbatches,
                "precision": "fp32" if job.workload.precision == "fp32" else "bf16",
            },
            "layout": small | kept | {"first_stage_less": 0, "last_stage_less": 0},
            "stack": job.stack,
        }
    )


def _small_model(model: Model, layers: int) -> dict[str, Any]:
    small: dict[str, Any] = {
        "name": f"{model.name[:280]} (shrunk)",
        **{"layers": layers, "hidden": 128, "ffn": 384, "head_dim": 16, "vocab": 256},
        **{"heads": 8, "kv_heads": 8 if model.kv_heads == model.heads else 4},
        **{"gated": model.gated, "tied": model.tied, "traits": model.traits},
    }
    if model.window and model.window_layers:
        windowed = layers if model.window_layers == model.layers else layers // 2
        small |= {"window": _SEQ_LEN // 2, "window_layers": windowed}
    if moe := model.moe:
        small["moe"] = {
            **{"experts": 8, "top_k": min(moe.top_k, 2), "expert_ffn": 64},
            **{"shared_ffn": 64 * bool(moe.shared_ffn), "dense_layers": min(moe.dense_layers, 1)},
        }
    return small
