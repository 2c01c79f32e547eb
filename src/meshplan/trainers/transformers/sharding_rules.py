"""What a transformers model needs on its own, under Accelerate's FSDP2, and under DeepSpeed."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy import logical_not as no

from meshplan.spec.columns import Array
from meshplan.trainers import base
from meshplan.trainers.base import Candidates, Rule

_WITHOUT_TP_PLAN = ("bloom", "falcon", "gpt2", "gpt_bigcode", "gptj", "mpt", "nemotron_h", "opt")


def where(applies: Array, rules: Iterable[Rule]) -> Iterator[Rule]:
    """The rules, applied only to the jobs for which `applies` is True."""
    for holds, need in rules:
        yield no(applies) | holds, need


def offloads_state(jobs: Candidates) -> Array:
    return jobs.recipe.has("offload", "optimizer", "weights")


def _torch_optimizer(jobs: Candidates) -> Iterator[Rule]:
    """Autograd gives a gradient its weight's type, and GradScaler refuses to unscale fp16 gradients."""
    recipe, precision = jobs.recipe, jobs.workload.precision
    master = recipe.has("master_weights", "fp32")
    yield master | (precision == "bf16"), f"master_weights fp32 to train in {precision}"
    yield (
        recipe.has("gradients", "fp32") == master,
        "gradients fp32 with master_weights fp32, and bf16 without",
    )
    yield no(master & recipe.has("optimizer_state", "bf16")), "master_weights none for optimizer_state bf16"
    yield np.asarray(jobs.stack.dp_overlap), "dp_overlap on: only DeepSpeed can turn it off"


def unsharded(jobs: Candidates) -> Iterator[Rule]:
    """One process, or DistributedDataParallel."""
    layouts, recipe = jobs.layout, jobs.recipe
    yield layouts.tp * layouts.cp * layouts.etp == 1, "zero 2 or 3 under FSDP for tp and cp"
    yield no(offloads_state(jobs)), "zero 2 or 3 to offload the optimizer or the weights"
    yield from _torch_optimizer(jobs)
    yield (
        (recipe.gradient_traffic == recipe.gradients) | (jobs.chips == 1),
        "gradient_traffic the same as gradients, unless it shards",
    )
    yield no(recipe.fp8_weights), "FSDP for fp8_weights"
    yield (layouts.zero >= 2) | no(recipe.reduce_each_microbatch), "zero 2 or 3 for reduce_each_microbatch"


def under_fsdp(jobs: Candidates) -> Iterator[Rule]:
    layouts, recipe = jobs.layout, jobs.recipe
    yield layouts.zero >= 2, "zero 2 or 3 under FSDP"
    yield (
        (layouts.shard > 1) | ((layouts.dp == 1) & ((layouts.cp > 1) | (layouts.tp == 1))),
        "shard above 1 with tp, cp or replicas",
    )
    yield from _tensor_parallel(jobs)
    yield from _context_parallel(jobs)
    yield from _torch_optimizer(jobs)
    # torch/distributed/fsdp/_fully_shard/_fsdp_api.py, CPUOffloadPolicy
    yield (
        recipe.has("offload", "optimizer") == recipe.has("offload", "weights"),
        "the optimizer and the weights offloaded together under FSDP",
    )
    yield (layouts.zero != 2) | no(recipe.has("offload", "weights")), base.OFFLOAD_NEEDS_ZERO_3
    # bitsandbytes' optimizers do not take sharded tensors, and torchao's 8-bit AdamW is for GPUs.
    master, eight_bit = recipe.has("master_weights", "fp32"), recipe.has("optimizer_state", "8bit")
    yield recipe.has("optimizer", "adamw", "sgd"), "optimizer adamw or sgd under FSDP"
    yield master | no(recipe.has("optimizer_state", "fp32")), "master_weights fp32 for fp32 state under FSDP"
    yield no(eight_bit & offloads_state(jobs)), "optimizer_state other than 8bit to offload it"
    yield no(recipe.has("lora_base", "8bit")), "a 4bit or unquantised LoRA base under FSDP"
    # accelerate/utils/fsdp_utils.py upcasts what is trained whenever mixed precision is on.
    yield (
        master | no(recipe.has("lora_base", "fp32") | recipe.lora_fp32_activations),
        "master_weights fp32 for a model loaded in fp32 under FSDP",
    )


def _tensor_parallel(jobs: Candidates) -> Iterator[Rule]:
    model, layouts, recipe = jobs.model, jobs.layout, jobs.recipe
    whole = layouts.tp == 1
    yield no(layouts.sp) | whole, "sp off: its tensor parallelism keeps sequences whole"
    yield base.no_tp_overlap(layouts)
    yield from base.whole_kv_heads(model, layouts)
    yield from base.even_splits(model, jobs.workload, layouts)
    if model.moe:
        yield layouts.etp == layouts.tp, "etp = tp"
    yield whole | no(recipe.loss_parallel), "loss_parallel off: its tensor parallelism gathers the logits"
    yield whole | (recipe.lora_rank == 0), "tp 1 for LoRA"
    yield whole | (model.family not in _WITHOUT_TP_PLAN), "tp 1: this family of models has no tp_plan"
    # distributed/fsdp.py shards a model that was split as it loaded, and has none of Accelerate's options.
    yield whole | ((layouts.zero == 3) & (layouts.cp == 1)), "zero 3 and cp 1 with tp"
    yield whole | no(offloads_state(jobs)), "tp 1 to offload the optimizer and the weights"
    yield whole | (jobs.workload.precision in ("bf16", "fp32")), "bf16 or fp32 with tp"
    yield (
        whole | (recipe.gradient_traffic == recipe.gradients),
        "gradient_traffic the same as gradients with tp",
    )


def _context_parallel(jobs: Candidates) -> Iterator[Rule]:
    """modeling_utils.py, supports_context_parallel; trainer.py asks for SDPA, which has no sinks."""
    model, layouts = jobs.model, jobs.layout
    whole = layouts.cp == 1
    yield from base.sequence_splits(jobs.workload, layouts)
    causal = set(model.mixer_pattern) == {"A"} and not model.sparse and "sinks" not in model.traits
    yield whole | causal, "cp 1 for windows, sinks, sparse attention and recurrent layers"
    yield whole | (jobs.stack.attention != "naive"), "cp 1 for naive attention"
    yield whole | (jobs.workload.document_len is None), "cp 1 for packed documents"
    yield whole | no(jobs.recipe.has("cp_exchange", "all-to-all")), "cp_exchange all-gather or ring"


def under_deepspeed(jobs: Candidates) -> Iterator[Rule]:
    """Paths are under deepspeed/runtime/."""
    layouts, recipe, precision = jobs.layout, jobs.recipe, jobs.workload.precision
    for degree in ("tp", "cp", "pp", "ep", "etp"):
        yield getattr(layouts, degree) == 1, f"{degree} 1: only ZeRO's data parallelism is exported"
    zero, offloaded = layouts.zero, recipe.has("offload", "optimizer")
    yield (zero == 0) | (layouts.shard == layouts.dp), "shard = dp: ZeRO shards over all ranks"
    yield (
        recipe.reduce_each_microbatch == (zero >= 2),
        "reduce_each_microbatch on at ZeRO stages 2 and 3, and off below them",
    )
    # zero/config.py; an offloaded optimizer is DeepSpeedCPUAdam (engine.py, zero_force_ds_cpu_optimizer).
    yield (zero >= 1) | no(offloaded), "zero 1 or above to offload the optimizer"
    yield (zero == 3) | no(recipe.has("offload", "weights")), "zero 3 to offload the weights"
    yield (
        no(offloaded) | (recipe.has("optimizer", "adamw") & no(recipe.has("optimizer_state", "8bit"))),
        "adamw without 8bit state to offload the optimizer",
    )
    # ZeRO flattens the weights, and Adafactor needs their shapes.
    yield no(recipe.has("optimizer", "adafactor")), "an optimizer other than adafactor under DeepSpeed"
    # config.py, _do_error_check; base_optimizer.py, _configure_master_weights; engine.py, get_data_types
    master, half_state = recipe.has("master_weights", "fp32"), recipe.has("optimizer_state", "bf16")
    yield master | ((zero >= 1) & (precision == "bf16")), "bf16 and zero 1 or above for master_weights none"
    yield no(master & half_state), "master_weights none for optimizer_state bf16"
    yield (
        master | (recipe.has("optimizer", "adamw") & (half_state != offloaded)),
        "adamw with either bf16 state or an offloaded optimizer, for master_weights none",
    )
    yield (
        (zero >= 1) | recipe.has("gradients", "bf16") | (precision == "fp32"),
        "zero 1 or above for fp32 gradients",
    )
    # engine.py casts the whole model to the precision of training.
    yield (
        (precision == "fp32") | no(recipe.has("lora_base", "fp32") | recipe.lora_fp32_activations),
        "a LoRA base that is not loaded in fp32, under DeepSpeed",
    )
    yield (
        (zero < 3) | no(recipe.has("lora_base", "8bit", "4bit")),
        "zero below 3, or FSDP, for a quantised base",
    )
