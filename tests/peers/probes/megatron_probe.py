"""Megatron validates an export at full size. It then trains a narrow copy, as one rank among fake ones."""

import copy
import io
import os
import sys
from contextlib import contextmanager, redirect_stdout
from itertools import repeat

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import megatron_stand_ins
import torch
from megatron.core import parallel_state, rerun_state_machine
from megatron.core.enums import ModelType
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import moe_logging
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.utils import get_attr_wrapped_model, get_model_config
from megatron.training import argument_utils, arguments, global_vars, theoretical_memory_usage, training
from megatron.training.models import gpt
from probing import fake_world, serve, torchrun

megatron_stand_ins.install()
arguments._print_args = lambda *_: None

_MTP_BLOCK_SPEC = gpt.mtp_block_spec
_NEED_ENGINE_TO_VALIDATE = dict.fromkeys(("apply_rope_fusion", "moe_permute_fusion"), False)
_NEED_A_GPU = {
    **dict.fromkeys(("fp8", "fp4", "moe_expert_rank_capacity_factor", "moe_mlp_glu_interleave_size")),
    **dict.fromkeys(("fp8_param_gather", "fp4_param_gather", "reuse_grad_buf_for_mxfp8_param_ag"), False),
    **dict.fromkeys(("moe_router_fusion", "moe_paged_stash", "use_transformer_engine_op_fuser"), False),
    **dict.fromkeys(("tp_comm_overlap", "gradient_accumulation_fusion", "delay_wgrad_compute"), False),
    **dict.fromkeys(("cpu_offloading", "init_model_with_meta_device", "te_rng_tracker"), False),
    **dict.fromkeys(("optimizer_cpu_offload", "use_precision_aware_optimizer"), False),
    **dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), torch.float32),
    **{"cuda_graph_impl": "none", "cuda_graph_modules": [], "dsa_kernel_backend": "none"},
}
_NARROW = dict.fromkeys(
    (
        *("kv_channels", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
        *("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim", "mamba_state_dim"),
        *("dsa_indexer_topk", "moe_latent_size"),
    ),
    4,
) | {"dsa_indexer_head_dim": 8}


def changed(args, changes):
    other = copy.copy(args)
    vars(other).update(changes)
    return other


def narrowed(args):
    """The same layers, heads, experts and layout, with small widths and few microbatches."""
    tp, cp, pp = (
        args.tensor_model_parallel_size,
        args.context_parallel_size,
        args.pipeline_model_parallel_size,
    )
    width = 4 * tp * args.expert_tensor_parallel_size
    widths = ("hidden_size", "ffn_hidden_size", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")
    sizes = _NARROW | dict.fromkeys(widths, width)
    batch = args.micro_batch_size * args.data_parallel_size
    return changed(
        args,
        {name: size for name, size in sizes.items() if getattr(args, name)}
        | dict.fromkeys(("seq_length", "max_position_embeddings"), 4 * tp * cp)
        | {"padded_vocab_size": width, "global_batch_size": min(args.global_batch_size, batch * max(pp, 2))},
    )


@contextmanager
def world_of(args, rank):
    with fake_world(args.world_size, rank), megatron_stand_ins.OnCpu():
        try:
            global_vars.set_global_variables(changed(args, {"rank": rank}), build_tokenizer=False)
            parallel_state.initialize_model_parallel(
                args.tensor_model_parallel_size,
                args.pipeline_model_parallel_size,
                args.virtual_pipeline_model_parallel_size,
                context_parallel_size=args.context_parallel_size,
                expert_model_parallel_size=args.expert_model_parallel_size,
                expert_tensor_parallel_size=args.expert_tensor_parallel_size,
                num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
                create_gloo_process_groups=False,
            )
            yield global_vars.get_args()
        finally:
            parallel_state.destroy_model_parallel()
            global_vars.unset_global_variables()
            rerun_state_machine.destroy_rerun_state_machine()
            MTPLossLoggingHelper.tracker.clear()
            moe_logging.destroy_moe_metrics_tracker()


def model_config(args):
    is_hybrid = args.hybrid_layer_pattern is not None
    return (argument_utils.hybrid_config_from_args if is_hybrid else argument_utils.gpt_config_from_args)(
        args
    )


def forward_step(batches, model, return_schedule_plan=False):
    args = global_vars.get_args()
    tokens = torch.zeros(
        args.micro_batch_size, args.seq_length // args.context_parallel_size, dtype=torch.long
    )
    run = get_attr_wrapped_model(model, "build_schedule_plan") if return_schedule_plan else model
    output = run(tokens, tokens, None, labels=tokens, loss_mask=torch.ones(tokens.shape))
    return output, lambda losses: (losses.float().mean(), {"lm loss": losses.detach().float().mean()})


def trained(args, rank, steps):
    """The log of Megatron's own training loop."""
    with world_of(changed(args, {"train_iters": steps}), rank) as args, redirect_stdout(io.StringIO()) as log:
        groups = ProcessGroupCollection.use_mpu_process_groups()
        container = argument_utils.pretrain_cfg_container_from_args(args, model_config(args))
        model, optimizer, scheduler = training.setup_model_and_optimizer(
            ModelType.encoder_or_decoder, cfg_container=container, pg_collection=groups
        )
        args.do_valid, config = False, get_model_config(model[0])
        batches = [rerun_state_machine.RerunDataIterator(repeat(None)) for _ in model]
        batches = batches if len(model) > 1 else batches[0]
        training.train(forward_step, model, optimizer, scheduler, batches, None, None, config, {}, None)
    return log.getvalue()


def parameters(args):
    """Of the whole model, built without memory."""
    with world_of(args, 0) as args, torch.device("meta"):
        torch.cuda.current_device = lambda: "meta"
        try:
            config = model_config(changed(args, {"perform_initialization": False}))
            model = config.get_builder_cls()(config).build_model(
                ProcessGroupCollection.use_mpu_process_groups()
            )
        finally:
            torch.cuda.current_device = lambda: "cpu"
        return sum(each.numel() for each in model.parameters())


def stages_of(args, config):
    if args.hybrid_layer_pattern:
        return list(map(len, args.hybrid_layer_pattern.partition("/")[0].split("|")))
    vpp, stages = args.virtual_pipeline_model_parallel_size, []
    with world_of(args, 0):
        for lap in range(vpp) if vpp else [None]:
            for rank in range(args.pipeline_model_parallel_size):
                parallel_state.set_pipeline_model_parallel_rank(rank)
                stages.append(get_num_layers_to_build(config, lap, rank))
    return stages


def understood(args, config):
    sharding = ["no_shard", "optim", "optim_grads", "optim_grads_params"]
    fsdp, dp = args.use_megatron_fsdp, args.data_parallel_size
    shards = args.use_distributed_optimizer or args.use_layer_wise_distributed_optimizer
    fp8 = config.fp8 and {"tensorwise": "fp8", "blockwise": "fp8-block", "mxfp8": "mxfp8"}[config.fp8_recipe]
    plain = "bf16" if config.bf16 else "fp16" if config.fp16 else "fp32"
    return {
        "chips": args.world_size,
        "dp": dp,
        "tp": config.tensor_model_parallel_size,
        "cp": config.context_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "ep": config.expert_model_parallel_size,
        "etp": config.expert_tensor_parallel_size if args.num_experts else 1,
        "zero": sharding.index(args.data_parallel_sharding_strategy) if fsdp else int(shards),
        "shard": dp // args.num_distributed_optimizer_instances if shards else None,
        "sp": config.sequence_parallel,
        "tp_overlap": config.tp_comm_overlap,
        "stages": stages_of(args, config),
        "micro_batch": args.micro_batch_size,
        "global_batch": args.global_batch_size,
        "seq_len": args.seq_length,
        "recompute": config.recompute_granularity or "none",
        "precision": "nvfp4" if config.fp4 else fp8 or plain,
        "flops_per_token": training.num_floating_point_operations(args, 1) / args.seq_length,
        "state_bytes": theoretical_memory_usage.compute_weight_and_optimizer_memory(args),
    }


def check_optimizer(args):
    """Its asserts come before it looks for Transformer Engine's Adam."""
    try:
        training.get_megatron_optimizer_config(args)
    except RuntimeError as error:
        if "requires FusedAdam" not in str(error):
            raise
    training.get_megatron_ddp_config(args)


def probe(launch):
    world, sys.argv[1:] = torchrun(launch)
    os.environ.update(WORLD_SIZE=str(world), RANK="0")
    sys.path[:0] = filter(None, [os.environ.get("PYTHONPATH")])
    gpt.mtp_block_spec = _MTP_BLOCK_SPEC  # an earlier export's layers may have replaced it
    args = arguments.validate_args(arguments.parse_args())
    args = changed(args, _NEED_ENGINE_TO_VALIDATE | {"use_gloo_process_groups": False})
    args.padded_vocab_size = args.vocab_size  # the cross-checks are of the model itself
    answer = understood(args, arguments.core_transformer_config_from_args(args))
    check_optimizer(args)
    args = changed(args, _NEED_A_GPU | {"check_for_nan_in_loss_and_grad": False, "rerun_mode": "disabled"})
    if args.moe_token_dispatcher_type == "flex":
        args.moe_token_dispatcher_type = "alltoall"
    if os.environ.get("PROBE_COUNT"):
        answer["params"] = parameters(args)
    if steps := int(os.environ.get("PROBE_STEPS", 0)):
        ends = {0, world - 1} if args.pipeline_model_parallel_size > 1 else {world - 1}
        answer["log"] = "".join(trained(narrowed(args), rank, steps) for rank in sorted(ends))
    return answer


serve(probe)
