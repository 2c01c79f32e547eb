"""From the roofline's ideal step to the full estimate of the same layout, one cause at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

from meshplan.roofline.expression import Scope
from meshplan.roofline.mixed import STEP, STEP_MATH
from meshplan.roofline.sweeps import MAX_SEQUENCES
from meshplan.roofline.symbols import DP, TP, B, C, N
from meshplan.spec.base import divisors
from meshplan.spec.cluster import Cluster
from meshplan.spec.columns import RECOMPUTES
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job, Workload
from meshplan.spec.model import PASSES, Model

_TILE = 128
_LARGEST_MICROBATCH = 1024
_TRAFFIC = ("tp", "cp", "ep", "pp", "dp")


@dataclass(frozen=True)
class Gap:
    ideal_math_s: float
    ideal_wait_s: float
    causes_s: dict[str, float]  # these and the two above sum to the estimate; one may be negative


def runnable(workload: Workload, replicas: int) -> Workload:
    """The nearest batch that gives each replica whole sequences. The roofline itself sees only tokens."""
    if workload.global_batch >= replicas:
        each = min(round(workload.global_batch / replicas), MAX_SEQUENCES // replicas)
        return Workload(seq_len=workload.seq_len, global_batch=each * replicas)
    tiles = max(round(workload.tokens / replicas / _TILE), 1)
    return Workload(seq_len=tiles * _TILE, global_batch=replicas)


def jobs_like(scope: Scope, model: Model, hardware: Hardware, workload: Workload) -> list[Job]:
    """The scope's FSDP × TP layout, at each recomputation and a few microbatch sizes."""
    dp, chips, torus = round(scope[DP]), round(scope[N]), hardware.fabric == "torus"
    sizes = [size for size in divisors(workload.global_batch // dp) if size <= _LARGEST_MICROBATCH]
    slices = (
        next(each for each in divisors(chips) if chips <= each * hardware.scale_up_domain) if torus else None
    )
    common = {
        "model": model,
        "cluster": Cluster(hardware=hardware, chips=chips, slices=slices),
        "workload": dict(workload) | {"precision": "bf16" if hardware.bf16_flops else "fp16"},
        "stack": {"framework": "maxtext" if torus else "torchtitan", "compile": True},
    }
    layout = {"dp": dp, "tp": round(scope[TP]), "zero": 3}
    return [
        Job.parse(common | {"layout": layout | {"micro_batch": size, "recompute": recompute}})
        for size in sorted({*sizes[:4], sizes[-1]})
        for recompute in RECOMPUTES
    ]


def gap(scope: Scope, model: Model, breakdown_s: Mapping[str, float]) -> Gap:
    """`breakdown_s` is the estimate's. Its matmuls and its traffic are set against the roofline's own."""
    tensors = [
        (tensor, layers)
        for block, layers in model.block_counts
        for part in block.parts
        for tensor in part.tensors
    ]
    per_token = sum(tensor.flops * layers for tensor, layers in tensors)
    per_token += sum(tensor.flops for tensor in model.output_tensors)
    all_matmuls = PASSES * per_token * scope[B] / (scope[N] * scope[C])
    wait = max(scope[STEP] - scope[STEP_MATH], 0.0)
    causes = {
        "other_matmuls": all_matmuls - scope[STEP_MATH],
        "matmul_speed": breakdown_s["matmul"] - all_matmuls,
        **{key: time for key, time in breakdown_s.items() if key not in ("matmul", *_TRAFFIC)},
        "traffic": sum(breakdown_s[key] for key in _TRAFFIC) - wait,
    }
    return Gap(scope[STEP_MATH], wait, causes)
