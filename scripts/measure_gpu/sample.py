"""Which jobs are measured, and how they are sized to a card. Importable without torch."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from meshplan.catalog.models import model_named
from meshplan.engine.shrink import shrink
from meshplan.engine.support import MATCHING_STACK
from meshplan.estimator.estimate import estimate_job
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Recompute
from meshplan.spec.model import Model
from meshplan.trainers.presets import with_recipe

Kind = Literal["engine", "full", "lora"]  # the last two are transformers

ROOMY = 0.7  # of the card's capacity: the most that a job which is meant to fit may need
_LENGTHS = range(64, 2**15 + 1, 64)
_CPU_SHORTER = 32

_ADAMW = {"optimizer": "adamw", "loss": "plain", "fused_kernels": False}
_FP32_STATE = {"master_weights": "fp32", "optimizer_state": "fp32", "gradients": "fp32"}
_RECIPES: dict[Kind, dict[str, Any]] = {
    "engine": _ADAMW | _FP32_STATE,
    "full": _ADAMW | {"master_weights": "none", "optimizer_state": "bf16", "gradients": "bf16"},
    "lora": _ADAMW | _FP32_STATE | {"lora": {"rank": 16}},
}


@dataclass(frozen=True)
class Design:
    kind: Kind
    preset: str
    seq_len: int
    micro_batch: int
    recompute: Recompute = "none"
    microbatches: int = 2  # with more than one, gradients are alive during a forward pass
    fullness: float | None = None  # the sequence is stretched until the job needs this share of capacity


# The most informative come first, since a slow card may not reach the end within its time.
DESIGNS = (
    Design("engine", "llama-3.2-1b", 2048, 2),
    Design("lora", "llama-3-8b", 2048, 1, "full"),
    Design("full", "llama-3.2-1b", 2048, 2),
    Design("engine", "qwen3-1.7b", 256, 8, fullness=0.92),
    Design("engine", "qwen3-1.7b", 256, 8, fullness=1.06),
    Design("lora", "llama-3.2-3b", 256, 8, fullness=0.95),
    Design("lora", "llama-3.2-3b", 256, 8, fullness=1.02),
    Design("engine", "llama-3-8b", 4096, 1, "full"),
    Design("full", "llama-3-8b", 4096, 1, "full"),
    Design("lora", "llama-3-8b", 2048, 1),
    Design("engine", "qwen2.5-0.5b", 512, 1),  # small enough for the host to set the pace
    Design("full", "qwen2.5-0.5b", 512, 1),
    Design("engine", "llama-3.2-1b", 2048, 2, "selective"),
    Design("engine", "qwen3-30b-a3b", 2048, 2),
    Design("full", "smollm2-1.7b", 1024, 8, microbatches=1),
    Design("lora", "qwen3-0.6b", 512, 4),
    Design("engine", "tinyllama-1.1b", 16384, 1, "full", microbatches=1),
    Design("full", "tinyllama-1.1b", 16384, 1, "full", microbatches=1),
)


def sample_for(cluster: Cluster, count: int) -> list[Job]:
    return [_sized(design, cluster) for design in DESIGNS[:count]]


def tiny_sample_for(cluster: Cluster, count: int) -> list[Job]:
    """For a CPU: the same designs, on models of about a million parameters."""
    jobs = []
    for design in DESIGNS[:count]:
        model = model_named(design.preset)
        tiny = shrink(_job(design, model, cluster)).model.model_copy(update={"family": model.family})
        jobs.append(_job(replace(design, seq_len=design.seq_len // _CPU_SHORTER), tiny, cluster))
    return jobs


def fullness_of(job: Job) -> float:
    memory = estimate_job(job).memory
    return memory.needed_gib / memory.capacity_gib


def _sized(design: Design, cluster: Cluster) -> Job:
    """The preset keeps its width, and as many of its layers as leave room."""
    preset = model_named(design.preset)
    vocab = preset.vocab

    def with_layers(layers: int) -> Job:
        return _job(design, _cut(preset, layers, vocab), cluster)

    while design.seq_len > _LENGTHS[0] and fullness_of(with_layers(1)) > ROOMY:  # on a small card
        design, vocab = replace(design, seq_len=design.seq_len // 2), max(vocab // 256, 1) * 128
    roomy = with_layers(max(_how_many_within(ROOMY, range(1, preset.layers + 1), with_layers), 1))
    if design.fullness is None:
        return roomy

    def with_length(seq_len: int) -> Job:
        return _job(replace(design, seq_len=seq_len), roomy.model, cluster)

    within = _how_many_within(design.fullness, _LENGTHS[:-1], with_length)
    # Rounding away from capacity keeps the job on its own side of it.
    return with_length(_LENGTHS[within if design.fullness > 1 else max(within - 1, 0)])


def _how_many_within(fullness: float, sizes: range, job_of: Callable[[int], Job]) -> int:
    return bisect_right(sizes, fullness, key=lambda size: fullness_of(job_of(size)))


def _cut(model: Model, layers: int, vocab: int) -> Model:
    cuts = [f"depth {layers}"] * (layers < model.layers) + [f"vocabulary {vocab}"] * (vocab < model.vocab)
    name = f"{model.name} cut to {' and '.join(cuts)}" if cuts else model.name
    return Model.parse(model.to_dict() | {"name": name, "layers": layers, "vocab": vocab})


def _job(design: Design, model: Model, cluster: Cluster) -> Job:
    stack = MATCHING_STACK.to_dict() if design.kind == "engine" else {"framework": "transformers"}
    sequences = design.micro_batch * design.microbatches
    job = {
        "id": f"{design.kind}, {model.name}, {design.micro_batch} × {design.seq_len} tokens, "
        f"recompute {design.recompute}",
        "model": model,
        "cluster": cluster,
        "workload": {"seq_len": design.seq_len, "global_batch": sequences, "precision": "bf16"},
        "layout": {"micro_batch": design.micro_batch, "recompute": design.recompute},
        "stack": stack | {"year": MATCHING_STACK.year, "attention": "flash2"},  # steps.py allows no other
        "recipe": _RECIPES[design.kind] | ({"routing": "balanced"} if model.moe else {}),
    }
    return with_recipe(Job.parse(job))
