"""What the engine can run, and the stack that it resembles. Importable without torch."""

from collections.abc import Iterator
from importlib.util import find_spec

from meshplan.errors import InputError
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Stack
from meshplan.spec.model import Model
from meshplan.spec.recipe import Recipe

# Eager FSDP2 with a plain cross-entropy. torchtitan differs by chunking its loss and recomputing to the end.
MATCHING_STACK = Stack(framework="fsdp", year=2026, compile=False)

TRAINED = "bf16", "fp32"
REHEARSED = *TRAINED, "fp16"  # training in fp16 would need loss scaling

_TRAITS = {"qkv_bias", "out_bias", "ffn_bias", "head_qk_norm", "shared_expert_gate"}
_MODEL_KEYS = {
    *("name", "family", "layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "gated", "tied"),
    *("window", "window_layers", "moe", "traits", "mixers", "feed_forwards"),
}
_MOE_KEYS = {"experts", "top_k", "expert_ffn", "shared_ffn", "dense_layers"}
_ALIGNMENT = 8  # grouped matmuls read rows in steps of 16 bytes


def require_torch() -> None:
    if find_spec("torch") is None:
        raise InputError(
            'This needs PyTorch, which is not installed. In a clone of meshplan, run: pip install ".[torch]"'
        )


def as_run(job: Job) -> Job:
    """The job as the engine runs it: with the engine's own stack and recipe, and no measurements."""
    cluster = Cluster(hardware="h100", chips=job.cluster.chips)  # no count depends on which GPU it is
    return job.model_copy(
        update={
            "cluster": cluster,
            "stack": MATCHING_STACK,
            "recipe": Recipe(loss_parallel=True, routing="balanced" if job.model.moe else None),
            "workload": job.workload.model_copy(update={"document_len": None}),
            "measured": None,
            "source": None,
        }
    )


def whole_backward(job: Job) -> bool:
    """Whether a schedule that puts off weight gradients has to compute them with the rest.

    Torch would recompute a whole layer for each weight's gradient, or fail where that is selective.
    """
    layout = job.layout
    return (
        layout.pp > 1 and layout.schedule in ("zero-bubble", "zbv", "dualpipe") and layout.recompute != "none"
    )


def differences(job: Job) -> list[str]:
    """Where the engine does not do as the job says."""
    notes = []
    if job.stack != MATCHING_STACK and job.stack.model_fields_set:
        notes.append("The job's trainer is not used: the engine is plain PyTorch FSDP2, not compiled.")
    if stated := [*job.recipe.stated(), *["document_len"] * bool(job.workload.document_len)]:
        notes.append(f"The engine has a recipe of its own, so these keys are not used: {', '.join(stated)}.")
    if whole_backward(job):
        notes.append(
            "With recomputation, weight gradients are computed at once, not delayed by the schedule."
        )
    return notes


def check_model(model: Model) -> None:
    lacking = sorted(set(model.to_dict()) - _MODEL_KEYS) + sorted(set(model.traits) - _TRAITS)
    lacking += [f"moe.{key}" for key in sorted(set(model.moe.to_dict()) - _MOE_KEYS)] if model.moe else []
    lacking += ["mixers"] * bool(set(model.mixer_pattern) - set("AW"))
    lacking += ["feed_forwards"] * ("-" in model.feed_forward_pattern)
    if lacking:
        raise InputError(
            f"The engine cannot build this model's {', '.join(lacking)}. It runs dense models with "
            "grouped-query attention, and mixtures of experts. For others, use `meshplan export`."
        )


def check_job(job: Job, precisions: tuple[str, ...]) -> None:
    """Raise InputError unless the engine can build the job."""
    check_model(job.model)
    if job.recipe.lora:
        raise InputError("The engine trains whole models, not adapters. For LoRA, use `meshplan export`.")
    if job.workload.precision not in precisions:
        raise InputError(
            f"workload.precision is {job.workload.precision}, which the engine cannot run. "
            f"Use {' or '.join(precisions)}."
        )
    for name, size, parts, divisor in _divisions(job):
        if size % divisor:
            raise InputError(
                f"{name} is {size}, but the engine needs a multiple of {parts} ({divisor}). Change either."
            )
    if problem := _schedule_problem(job):
        raise InputError(
            f"Each data-parallel rank has {job.microbatches} microbatches, but torch's {job.layout.schedule} "
            f"schedule needs {problem}. Change workload.global_batch or layout.micro_batch."
        )


def _divisions(job: Job) -> Iterator[tuple[str, int, str, int]]:
    model, layout, seq_len = job.model, job.layout, job.workload.seq_len
    yield "model.head_dim", model.head_dim, "a rotary pair", 2
    yield "model.kv_heads", model.kv_heads, "tp", layout.tp
    if "D" in model.feed_forward_pattern:
        yield "model.ffn", model.ffn, "tp", layout.tp
    if layout.cp > 1:
        yield "workload.seq_len", seq_len, "2 × cp", 2 * layout.cp
    if layout.sp or model.moe:
        yield "micro_batch × seq_len / cp", layout.micro_batch * seq_len // layout.cp, "tp", layout.tp
    if model.moe:
        yield "model.hidden", model.hidden, "the grouped matmul's step", _ALIGNMENT
        yield "model.moe.expert_ffn", model.moe.expert_ffn, f"{_ALIGNMENT} × etp", _ALIGNMENT * layout.etp
        yield "model.moe.shared_ffn", model.moe.shared_ffn, "tp", layout.tp


def _schedule_problem(job: Job) -> str | None:
    layout, count = job.layout, job.microbatches
    if layout.schedule in ("1f1b", "dualpipe") and count < layout.pp * layout.vpp and layout.pp > 1:
        return f"at least pp × vpp = {layout.pp * layout.vpp}"
    if layout.schedule in ("interleaved", "zero-bubble") and count % max(count // layout.pp, 1):
        return f"equal rounds of them, such as a multiple of pp = {layout.pp}"
    return None
