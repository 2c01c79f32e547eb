"""How each framework stores, recomputes and overlaps. These are facts of its code, not fitted."""

from dataclasses import dataclass
from typing import Any

from meshplan.spec.hardware import Hardware
from meshplan.spec.job import AttentionKernel, Stack

KERNELS: tuple[AttentionKernel, ...] = ("naive", "flash1", "flash2", "flash3")
NAIVE, FLASH1, FLASH2, FLASH3 = range(4)
# What "selective" recomputation keeps.
ALL_BUT_SCORES, ALL_BUT_CHEAP, EVERY_OTHER_MATMUL, MATMULS = range(4)
# How the loss treats the logits: in place, by a compiled kernel, by fp32 copies, or a piece at a time.
IN_PLACE, COMPILED, COPIED, CHUNKED = range(4)
LOSS_CHUNKS = 8


@dataclass(frozen=True)
class Behaviour:
    """Each field is one value, or an array of them over jobs. The defaults are Megatron's."""

    year: Any
    kernel: Any
    # Bytes per parameter.
    weight_bytes: Any = 2.0
    gradient_bytes: Any = 4.0
    optimizer_bytes: Any = 12.0  # an fp32 master copy and two Adam moments
    reduce_bytes: Any = 4.0  # of a gradient on the wire
    flat_buffer_bytes: Any = 0.0  # of a further copy that it makes when it shards state
    bucket_bytes: Any = 0.0  # of fixed communication buffers
    all_reduces_up_to: Any = 0  # the last ZeRO stage at which it all-reduces whole gradients
    frees_gradients: Any = False  # between steps; its weights are then the optimizer's master copy
    fuses_accumulation: Any = True  # the weight-gradient matmul adds into the gradient in place
    # Operators.
    eager: Any = 0.0  # the share of norms, rotary embeddings and gates that run as chains of small kernels
    whole_graph: Any = False  # one compiled program, so no kernel launches and planned memory
    dtensor: Any = False  # it runs on torch's own FSDP2, DTensor and pipeline schedules
    keeps_embedding: Any = False  # gathered for the whole step, as it is in the outermost FSDP unit
    fuses_norms: Any = False  # even in eager mode
    fp8_engine: Any = True  # casts are fused into the kernels around a matmul, and only their result is saved
    tuned_experts: Any = True  # fused routing and permutation, and a dispatcher made for it
    loss: Any = IN_PLACE
    selective: Any = ALL_BUT_SCORES
    stops_recompute_early: Any = False  # a block's last matmul is not redone, as nothing needs its output
    keeps_gathered_input: Any = False  # under sequence parallelism, rather than gathering it again
    overlaps_dp: Any = True
    overlaps_sharded_dp: Any = True  # under ZeRO too
    overlaps_cp: Any = True
    overlaps_p2p: Any = False


_MASTER_WEIGHTS = {
    "weight_bytes": 4.0,
    "optimizer_bytes": 8.0,
    "frees_gradients": True,
    "fuses_accumulation": False,
}


def best_kernel(stack: Stack, chip: Hardware) -> AttentionKernel:
    if stack.year <= 2021 or (chip.bf16_flops is None and chip.vendor == "nvidia"):
        return "naive"
    if chip.fabric == "torus":
        return "flash3"
    if stack.year == 2022:
        return "flash1"
    hopper_or_later = chip.vendor == "nvidia" and (chip.bf16_flops or 0) > 5e14
    return "flash3" if hopper_or_later and stack.year >= 2024 else "flash2"


def _megatron(stack: Stack, moe: bool) -> dict[str, Any]:
    overlaps = stack.year >= 2023
    selective = ALL_BUT_CHEAP if moe and stack.year >= 2025 else ALL_BUT_SCORES
    return {"overlaps_dp": overlaps, "overlaps_p2p": overlaps, "selective": selective}


def _xla() -> dict[str, Any]:
    return _MASTER_WEIGHTS | {
        "reduce_bytes": 2.0,
        "whole_graph": True,
        "loss": COMPILED,
        "selective": MATMULS,
        "stops_recompute_early": True,
        "overlaps_p2p": True,
    }


def _pytorch(stack: Stack) -> dict[str, Any]:
    titan = stack.framework == "torchtitan"
    if titan:
        loss = CHUNKED if stack.year >= 2026 else COMPILED if stack.compile and stack.year == 2025 else COPIED
    else:  # FSDP is a library, and the loss is whichever its user wrote
        loss = COMPILED if stack.compile or stack.year <= 2023 else COPIED
    return _MASTER_WEIGHTS | {
        "reduce_bytes": 4.0 if titan or stack.year >= 2025 else 2.0,
        "eager": float(not stack.compile),
        "dtensor": True,
        "fp8_engine": not titan,
        "tuned_experts": not titan,
        "loss": loss,
        "selective": EVERY_OTHER_MATMUL,
        "fuses_norms": stack.year >= 2026,
        "keeps_embedding": stack.year <= 2024,
        "stops_recompute_early": stack.year >= 2024 and not (titan and stack.year >= 2026),
        "keeps_gathered_input": True,
        "overlaps_cp": False,
    }


def _deepspeed(stack: Stack) -> dict[str, Any]:
    return {
        "gradient_bytes": 2.0,
        "optimizer_bytes": 16.0,  # its step also makes an fp32 copy of the gradient shard
        "reduce_bytes": 2.0,
        "bucket_bytes": 4e9,  # reduce and gather buckets of 5e8 elements, each double-buffered
        "fuses_accumulation": False,
        "eager": float(not stack.compile),
        "tuned_experts": False,
        "loss": COPIED,
        "overlaps_dp": stack.year >= 2024,
        "all_reduces_up_to": 1,
    }


def _nanotron() -> dict[str, Any]:
    return {
        "gradient_bytes": 6.0,  # a 16-bit gradient beside the fp32 one that it is added to
        "flat_buffer_bytes": 2.0,
        "all_reduces_up_to": 1,
        "fuses_accumulation": False,
        "eager": 1.0,
        "tuned_experts": False,
        "loss": COPIED,
        "overlaps_sharded_dp": False,  # it wraps the model in torch's DDP only without ZeRO
    }


def _framework_traits(stack: Stack, chip: Hardware, moe: bool) -> dict[str, Any]:
    """An `other` framework is taken to be like XLA if it compiles, and like Megatron if not."""
    framework = stack.framework
    if framework == "maxtext" or chip.fabric == "torus" or (framework == "other" and stack.compile):
        return _xla()
    if framework in ("torchtitan", "fsdp", "transformers"):
        return _pytorch(stack)
    if framework == "deepspeed":
        return _deepspeed(stack)
    if framework == "nanotron":
        return _nanotron()
    if framework == "other":  # with the usual 16 bytes a parameter
        return _megatron(stack, moe) | {"gradient_bytes": 2.0, "reduce_bytes": 2.0}
    return _megatron(stack, moe)


def behaviour_of(stack: Stack, chip: Hardware, precision: str, *, moe: bool) -> Behaviour:
    traits = _framework_traits(stack, chip, moe)
    if stack.bf16_gradients or precision == "fp16":
        traits["reduce_bytes"] = 2.0
    if stack.bf16_gradients and not traits.get("frees_gradients"):
        traits["gradient_bytes"] = 2.0
    if precision == "fp32":
        traits |= {"weight_bytes": 4.0, "gradient_bytes": 4.0, "optimizer_bytes": 8.0, "reduce_bytes": 4.0}
    if not stack.dp_overlap:
        traits["overlaps_dp"] = False
    return Behaviour(float(stack.year), KERNELS.index(stack.attention or best_kernel(stack, chip)), **traits)
