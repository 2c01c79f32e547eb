import os
import sys
import typing

import torch
import typing_extensions
from probing import fake_world, serve, torchrun

typing.override = typing_extensions.override

from megatron.core import parallel_state  # noqa: E402
from megatron.core.transformer import transformer_config  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.training import arguments, theoretical_memory_usage, training, vocab_utils  # noqa: E402

# Stand-ins for a Hopper GPU with Transformer Engine, of which validation asks only the versions.
arguments.get_device_arch_version = lambda: 9
torch.cuda.get_device_capability = lambda *_: (9, 0)
transformer_config.is_te_min_version = lambda *_, **__: True
arguments._print_args = lambda *_: None
_NEED_ENGINE_KERNELS = ("apply_rope_fusion", "moe_permute_fusion")


def layers_of(config, lap, rank):
    parallel_state.set_pipeline_model_parallel_rank(rank)
    return get_num_layers_to_build(config, lap, rank)


def probe(launch):
    world, sys.argv[1:] = torchrun(launch)
    os.environ.update(WORLD_SIZE=str(world), RANK="0")
    args = arguments.validate_args(arguments.parse_args())
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    args.padded_vocab_size = vocab_utils.calculate_padded_vocab_size(args.vocab_size, 128, tp, False)
    for name in _NEED_ENGINE_KERNELS:
        setattr(args, name, False)
    config = arguments.core_transformer_config_from_args(args)
    vpp = args.virtual_pipeline_model_parallel_size
    with fake_world(world):
        try:
            parallel_state.initialize_model_parallel(
                tp,
                pp,
                vpp,
                context_parallel_size=args.context_parallel_size,
                expert_model_parallel_size=args.expert_model_parallel_size,
                expert_tensor_parallel_size=args.expert_tensor_parallel_size,
                num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
                create_gloo_process_groups=False,
            )
            dp = parallel_state.get_data_parallel_world_size()
            laps = range(vpp) if vpp else [None]
            stages = [layers_of(config, lap, rank) for lap in laps for rank in range(pp)]
        finally:
            parallel_state.destroy_model_parallel()
    sharding = ["no_shard", "optim", "optim_grads", "optim_grads_params"].index(
        args.data_parallel_sharding_strategy
    )
    args.padded_vocab_size = args.vocab_size  # the cross-checks are of the model itself
    return {
        "chips": world,
        "dp": dp,
        "tp": config.tensor_model_parallel_size,
        "cp": config.context_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "ep": config.expert_model_parallel_size,
        "etp": config.expert_tensor_parallel_size if args.num_experts else 1,
        "zero": sharding if args.use_megatron_fsdp else int(args.use_distributed_optimizer),
        "shard": dp // args.num_distributed_optimizer_instances,
        "sp": config.sequence_parallel,
        "tp_overlap": config.tp_comm_overlap,
        "stages": stages,
        "micro_batch": args.micro_batch_size,
        "global_batch": args.global_batch_size,
        "seq_len": args.seq_length,
        "recompute": config.recompute_granularity or "none",
        "precision": "fp8" if config.fp8 else "bf16" if config.bf16 else "fp16" if config.fp16 else "fp32",
        "flops_per_token": training.num_floating_point_operations(args, 1) / args.seq_length,
        "state_bytes": theoretical_memory_usage.compute_weight_and_optimizer_memory(args),
    }


serve(probe)
