"""The switches that torchtitan takes only from Python code, and not from its command line."""

from typing import Annotated, Literal, Self

from pydantic import Field

from meshplan.catalog.hardware import chip_of
from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.job import AttentionKernel, Job
from meshplan.spec.runtime import KERNELS
from meshplan.trainers.presets import Situation, runtime_of
from meshplan.trainers.torchtitan.attention import backend_for, is_hopper_or_later
from meshplan.trainers.torchtitan.recipe_rules import largest_capacity

QUANTIZATIONS = {"fp8": "float8", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
ROTATIONS = {"all-gather": "allgather", "ring": "alltoall"}


def priced_kernel(job: Job) -> AttentionKernel:
    return KERNELS[int(runtime_of(Situation.of(job), job.recipe).attention_kernel)]


def backend_of(job: Job) -> str:
    """The backend that has the kernel which the estimate assumes. If none does, FlexAttention."""
    backend = backend_for(priced_kernel(job), job.model, job.workload)
    lacks_kernel = backend == "flex_flash" and not is_hopper_or_later(chip_of(job.cluster))
    return "flex" if backend is None or lacks_kernel else backend


class CodeSwitches(Value):
    """`RECIPE` in an exported module. The defaults are those of torchtitan's own configurations."""

    attention: Literal["math", "flash", "cudnn", "flex", "flex_flash", "varlen"] = "flex"
    document_len: Count | None = None
    quantization: Literal["float8", "mxfp8", "nvfp4"] | None = None
    chunked_loss: bool = True
    recompute_layers: Count | None = None
    cp_rotate_method: Literal["allgather", "alltoall"] = "allgather"
    comm_backend: Literal["standard", "deepep", "hybridep"] = "standard"
    non_blocking_capacity_factor: Annotated[Amount, Field(gt=0, le=1)] | None = None

    @classmethod
    def of(cls, job: Job) -> Self:
        recipe, moe, share = job.recipe, job.model.moe, None
        if moe and recipe.capacity_factor:
            share = float(recipe.capacity_factor / largest_capacity(moe, job.layout.ep))
        backend = recipe.dispatcher if recipe.dispatcher in ("deepep", "hybridep") else "standard"
        return cls.parse(
            {
                "attention": backend_of(job),
                "document_len": job.workload.document_len,
                "quantization": QUANTIZATIONS.get(job.workload.precision),
                "chunked_loss": recipe.loss == "chunked",
                "recompute_layers": recipe.recompute_layers,
                "cp_rotate_method": ROTATIONS.get(recipe.cp_exchange or "", "allgather"),
                "comm_backend": backend,
                "non_blocking_capacity_factor": share,
            }
        )
