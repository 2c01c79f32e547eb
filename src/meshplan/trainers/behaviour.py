"""How each framework stores, recomputes and overlaps. These are facts of its code, not fitted."""

from dataclasses import dataclass, replace
from typing import Any

from meshplan.spec.hardware import Hardware
from meshplan.spec.job import AttentionKernel, Stack

KERNELS: tuple[AttentionKernel, ...] = ("naive", "flash1", "flash2", "flash3")
NAIVE, FLASH1, FLASH2, FLASH3 = range(4)
# What "selective" recomputation keeps.
ALL_BUT_SCORES, EVERY_OTHER_MATMUL, MATMULS = range(3)


@dataclass(frozen=True)
class Behaviour:
    """Each field is one value, or an array of them over jobs. The defaults are Megatron's."""

    year: Any
    kernel: Any
    overlaps_dp: Any
    # Bytes per parameter.
    weight_bytes: Any = 2.0
    gradient_bytes: Any = 4.0
    optimizer_bytes: Any = 12.0  # an fp32 master copy and two Adam moments
    reduce_bytes: Any = 4.0  # of a gradient on the wire
    frees_gradients: Any = False  # between steps, so the first backward pass starts without them
    fuses_accumulation: Any = True  # the weight-gradient matmul adds into the gradient in place
    # Operators.
    eager: Any = False  # norms, rotary embeddings and gates run as chains of small kernels
    whole_graph: Any = False  # one compiled program, so no kernel launches and planned memory
    dtensor: Any = False
    selective: Any = ALL_BUT_SCORES
    stops_recompute_early: Any = False  # a block's last matmul is not redone, as nothing needs its output
    keeps_gathered_input: Any = False  # under sequence parallelism, rather than gathering it again
    overlaps_cp: Any = True
    overlaps_p2p: Any = True
    dp_overlap_share: Any = 1.0  # of its data-parallel traffic that it tries to hide


def best_kernel(stack: Stack, chip: Hardware) -> AttentionKernel:
    if stack.year <= 2021 or (chip.bf16_flops is None and chip.vendor == "nvidia"):
        return "naive"
    if chip.fabric == "torus":
        return "flash3"
    if stack.year == 2022:
        return "flash1"
    recent = chip.vendor == "nvidia" and chip.fp8_flops and chip.scale_up_bandwidth > 4e10
    return "flash3" if recent and stack.year >= 2024 else "flash2"


def behaviour_of(stack: Stack, chip: Hardware, precision: str) -> Behaviour:
    kernel = KERNELS.index(stack.attention or best_kernel(stack, chip))
    megatron = Behaviour(float(stack.year), kernel, stack.dp_overlap)
    sharded = replace(
        megatron,
        weight_bytes=4.0,
        optimizer_bytes=8.0,
        frees_gradients=True,
        fuses_accumulation=False,
        stops_recompute_early=stack.year >= 2024,
        keeps_gathered_input=True,
    )
    framework = stack.framework
    if framework == "maxtext" or chip.fabric == "torus" or (framework == "other" and stack.compile):
        result = replace(
            sharded, reduce_bytes=2.0, whole_graph=True, selective=MATMULS, stops_recompute_early=True
        )
    elif framework in ("torchtitan", "fsdp"):
        result = replace(
            sharded,
            reduce_bytes=4.0 if framework == "torchtitan" or stack.year >= 2025 else 2.0,
            eager=not stack.compile,
            dtensor=True,
            selective=EVERY_OTHER_MATMUL,
            overlaps_cp=False,
            overlaps_p2p=False,
        )
    elif framework == "deepspeed":
        result = replace(
            megatron,
            gradient_bytes=2.0,
            reduce_bytes=2.0,
            fuses_accumulation=False,
            eager=not stack.compile,
            overlaps_p2p=False,
            dp_overlap_share=float(stack.year >= 2024),
        )
    elif framework == "nanotron":
        result = replace(megatron, gradient_bytes=6.0, fuses_accumulation=False, overlaps_p2p=False)
    else:
        result = replace(
            megatron, overlaps_p2p=stack.year >= 2023, dp_overlap_share=float(stack.year >= 2023)
        )
    if precision == "fp16" and not result.frees_gradients:
        return replace(result, reduce_bytes=2.0)
    if precision == "fp32":
        return replace(result, weight_bytes=4.0, gradient_bytes=4.0, optimizer_bytes=8.0, reduce_bytes=4.0)
    return result
