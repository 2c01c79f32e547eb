"""Facts about a trainer's code that affect its cost, and that no switch of the recipe can change."""

from dataclasses import dataclass
from typing import Any, get_args

from meshplan.spec.job import AttentionKernel

KERNELS: tuple[AttentionKernel, ...] = get_args(AttentionKernel)
NAIVE, FLASH1, FLASH2, FLASH3 = range(4)


@dataclass(frozen=True)
class Runtime:
    """Each field is one value, or an array of them over jobs. Trainers set them in their presets.toml."""

    attention_kernel: Any = FLASH2

    # Weights and gradients.
    weights_are_master: Any = False  # the fp32 master copy is the stored weight, and is cast for each use
    frees_gradients: Any = False  # between steps, as zero_grad(set_to_none=True) does
    fuses_accumulation: Any = False  # the weight-gradient matmul adds into the gradient in place
    spare_gradient_bytes: Any = 0.0  # per parameter, of an extra gradient copy that it keeps
    master_gradient_bytes: Any = 0.0  # per parameter, of an fp32 gradient beside the master weights
    updates_all_at_once: Any = False  # torch's foreach AdamW makes a temporary as large as a moment
    # Unless the moments are fp32, the master copy holds only the 16 bits that the bf16 weight lacks.
    stores_master_remainders: Any = False
    sgd_has_momentum: Any = False
    copies_adapter_input: Any = False  # each LoRA adapter casts, and so saves, its own copy of its input
    peft_adapters: Any = False  # one adapter for each Hugging Face module, even one that fuses q, k and v
    loads_on_device: Any = False  # each chip holds the whole model before it is sharded

    # Data parallelism.
    fsdp2: Any = False  # it runs on PyTorch's FSDP2, DTensor and pipeline schedules
    keeps_embedding_gathered: Any = False  # for the whole step, since it is in the outermost FSDP unit
    # It keeps each frozen layer's input, and that input's gradient, until the backward pass ends.
    holds_frozen_inputs: Any = False
    # It all-gathers weights and reduces gradients for every microbatch, even where once a step would do.
    syncs_each_microbatch: Any = False
    all_reduces_up_to: Any = 0  # the last ZeRO stage at which it all-reduces whole gradients
    flat_buffer_bytes: Any = 0.0  # per parameter, of a flattened copy that it makes when it shards state
    bucket_bytes: Any = 0.0  # of fixed communication buffers, when it shards state
    overlaps_dp: Any = True
    overlaps_sharded_dp: Any = True

    # Tensor and pipeline parallelism.
    keeps_gathered_input: Any = False  # with sp, it saves the all-gathered input instead of gathering again
    # It overlaps tp traffic with the weight-gradient matmul, even without tp_overlap.
    overlaps_tp_backward: Any = False
    overlaps_tp_in_mla: Any = True  # tp_overlap works for latent attention too
    overlaps_p2p: Any = False  # pipeline sends, in an interleaved schedule

    # Kernels.
    whole_graph: Any = False  # XLA compiles the step whole: no launches, and memory planned ahead
    eager_modules: Any = False  # Hugging Face's model code, uncompiled; see cost/eager_modules.py
    loss_tile: Any = 0.0  # logits that a chunked loss works on at once, where that is fixed
    calls_each_operator: Any = False  # Python calls every operator, so fusing them saves no launch time
    fuses_norms: Any = False  # even without fused_kernels
    fuses_casts: Any = False  # casts to fp8 or fp4 are fused into the neighbouring kernels
    caches_quantised_weights: Any = False  # between microbatches, unless they are stored quantised
    loss_in_place: Any = False  # the loss overwrites its one copy of the logits
    spare_logit_bytes: Any = 0.0  # for each logit, of a further copy that a fused loss does not remove
    loss_chunks: Any = 8.0
    rotary_tables_in_each_layer: Any = False  # where others share one among all layers

    # Experts.
    fuses_routing: Any = False  # scoring, sorting by expert and the experts' activation
    tuned_grouped_gemm: Any = False  # a vendor's kernels, and not the framework's stock one
    launches_each_expert: Any = False  # its grouped matmul is one kernel for each expert
    # It applies the router's weights inside the experts, so their outputs need not be saved.
    scales_inside_experts: Any = False
    combines_experts_in_fp32: Any = False  # so it saves their outputs, and makes their gradients, in fp32
    expert_intermediates: Any = 1.0  # tensors that an expert's unfused activation function saves

    # Recomputation.
    recomputes_every_other_matmul: Any = False  # what "selective" means, where no modules are named
    recomputes_dense_activation: Any = True  # recomputing "activation" also covers dense MLPs
    stops_recompute_early: Any = False  # a layer's last matmul is not redone, as nothing needs its output
