"""How a trainer's code works, where no switch of the recipe says it."""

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
    frees_gradients: Any = False  # between steps
    fuses_accumulation: Any = False  # the weight-gradient matmul adds into the gradient in place
    spare_gradient_bytes: Any = 0.0  # per parameter, of a further whole gradient that it keeps
    master_gradient_bytes: Any = 0.0  # per parameter, of an fp32 gradient beside the master weights
    updates_all_at_once: Any = False  # torch's foreach AdamW makes a temporary as large as a moment
    stores_master_remainders: Any = False  # with 16-bit moments, only the 16 bits that a bf16 weight lacks
    sgd_has_momentum: Any = False
    copies_adapter_input: Any = False  # each LoRA adapter casts, and so saves, its own copy of its input
    peft_adapters: Any = False  # one for each module of Hugging Face's code, which may hold several targets
    loads_on_device: Any = False  # each chip holds the whole model before it is sharded

    # Data parallelism.
    fsdp2: Any = False  # it runs on PyTorch's FSDP2, DTensor and pipeline schedules
    keeps_embedding_gathered: Any = False  # for the whole step, since it is in the outermost FSDP unit
    holds_frozen_inputs: Any = False  # and their gradients, of every layer, until the backward pass ends
    syncs_each_microbatch: Any = (
        False  # even weights that stay gathered are fetched again, and replicas reduced
    )
    all_reduces_up_to: Any = 0  # the last ZeRO stage at which it all-reduces whole gradients
    flat_buffer_bytes: Any = 0.0  # per parameter, of a further copy that it makes when it shards state
    bucket_bytes: Any = 0.0  # of fixed communication buffers, when it shards state
    overlaps_dp: Any = True
    overlaps_sharded_dp: Any = True

    # Tensor and pipeline parallelism.
    keeps_gathered_input: Any = False  # under sequence parallelism, instead of gathering it again
    overlaps_tp_backward: Any = False  # beside the weight-gradient matmul, without being asked
    overlaps_tp_in_mla: Any = True  # tp_overlap works for latent attention too
    overlaps_p2p: Any = False  # pipeline sends, in an interleaved schedule

    # Kernels.
    whole_graph: Any = False  # one compiled program: no kernel launches, and memory that is planned ahead
    eager_modules: Any = (
        False  # Hugging Face's model code, uncompiled: cost/eager_modules.py counts its tensors
    )
    loss_tile: Any = 0.0  # logits that a chunked loss works on at once, where that is fixed
    calls_each_operator: Any = False  # from Python, even those that are fused
    fuses_norms: Any = False  # even without fused_kernels
    fuses_casts: Any = False  # to a low precision, into the kernels around a matmul
    caches_quantised_weights: Any = False  # between microbatches, unless they are stored quantised
    loss_in_place: Any = False  # the loss overwrites its one copy of the logits
    spare_logit_bytes: Any = 0.0  # for each logit, of a further copy that a fused loss does not remove
    loss_chunks: Any = 8.0

    # Experts.
    fuses_routing: Any = False  # scoring, sorting by expert and the experts' activation
    tuned_grouped_gemm: Any = False  # a vendor's kernels, and not the framework's stock one
    launches_each_expert: Any = False  # its grouped matmul is one kernel for each expert
    scales_inside_experts: Any = False  # by the router's weights, so that the experts' outputs are not saved
    combines_experts_in_fp32: Any = False  # so it saves their outputs, and makes their gradients, in fp32

    # Recomputation.
    recomputes_every_other_matmul: Any = False  # what "selective" means, where no modules are named
    recomputes_dense_activation: Any = True  # the module "activation" is not only that of the experts
    stops_recompute_early: Any = False  # a layer's last matmul is not redone, as nothing needs its output
