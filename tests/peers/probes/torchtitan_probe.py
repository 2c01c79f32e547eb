import importlib
import itertools
import os
import sys

import torch
from probing import fake_world, serve, torchrun
from torchtitan.components.quantization import float8, mx
from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims, parallel_dims, pipeline_parallel
from torchtitan.tools import utils

utils.get_cuda_flash_attention_impl = lambda: None
parallel_dims.device_type = "cpu"
ENDS = itertools.cycle((0, -1))  # the first rank and the last, in turn
float8.has_cuda_capability = mx.has_cuda_capability = utils.has_cuda_capability = lambda *_: True


def parse(arguments):
    sys.modules.pop("planned_model", None)
    sys.path.insert(0, os.environ.get("PYTHONPATH", "."))
    importlib.invalidate_caches()
    try:
        return ConfigManager().parse_args(arguments)
    finally:
        del sys.path[0]


def spread(model, config, dims):
    """Split, shard and schedule this rank's part, as the trainer does."""
    spec = config.model_spec
    common = {
        "parallel_dims": dims,
        "training": config.training,
        "parallelism": config.parallelism,
        "compile_config": config.compile,
        "ac_config": config.activation_checkpoint,
        "dump_folder": config.dump_folder,
    }
    if not dims.pp_enabled:
        spec.parallelize_fn(model, **common)
        return {"stages": [len(spec.model.layers)], "micro_batch": config.training.local_batch_size}
    schedule, *_ = spec.pipelining_fn(
        model,
        **common,
        device=torch.device("cpu"),
        model_config=spec.model,
        parallelize_fn=spec.parallelize_fn,
        loss_fn=config.loss.build(compile_config=config.compile),
    )
    metadata = pipeline_parallel._get_pipeline_metadata(dims, config.parallelism, spec.model)
    chunks = (
        config.parallelism.module_fqns_per_model_part
        or pipeline_parallel._generate_llm_fqn_per_model_part(*metadata)
    )
    return {
        "stages": [sum(name.startswith("layers.") for name in chunk) for chunk in chunks],
        "schedule": type(schedule).__name__,
        "micro_batch": config.training.local_batch_size // schedule._n_microbatches,
    }


def probe(launch):
    world, arguments = torchrun(launch)
    config = parse(arguments)
    parallelism, training = config.parallelism, config.training
    dims = ParallelDims.from_config(parallelism, world)
    config.model_spec.model.update_from_config(config=config)
    with torch.device("meta"):
        model = config.model_spec.model.build()
    model.verify_module_protocol()
    params = sum(each.numel() for name, each in model.named_parameters() if not name.startswith("mtp"))
    kinds = {type(module).__name__ for module in model.modules()}
    quantised = [
        ours for theirs, ours in {"Float8Linear": "fp8", "MXFP8Linear": "mxfp8"}.items() if theirs in kinds
    ]
    placed = {"micro_batch": training.local_batch_size}
    if "PROBE_PARSE_ONLY" not in os.environ:
        with fake_world(world, next(ENDS) % world):
            dims.build_mesh()
            placed = spread(model, config, dims)
    dp = dims.dp_replicate * dims.dp_shard
    batch = training.global_batch_size if training.global_batch_size > 0 else training.local_batch_size * dp
    assert batch % (training.local_batch_size * dp) == 0
    checkpointing = type(config.activation_checkpoint).__qualname__
    compiled = config.compile.components if config.compile.enable else []
    return {
        **placed,
        **{name: getattr(dims, name) for name in ("tp", "cp", "pp", "ep")},
        "chips": world,
        "dp": dp,
        "shard": dims.dp_shard,
        "zero": 2 if parallelism.fsdp_reshard_after_forward == "never" else 3,
        "sp": parallelism.enable_sequence_parallel and dims.tp > 1,
        "tp_overlap": config.compile.enable_async_tensor_parallel,
        "compile": "model" in compiled,
        "global_batch": batch,
        "seq_len": training.seq_len,
        "recompute": {"NoneType": "none", "SelectiveAC.Config": "selective", "FullAC.Config": "full"}[
            checkpointing
        ],
        "precision": (*quantised, {"bfloat16": "bf16", "float32": "fp32"}[training.mixed_precision_param])[0],
        "cuda_graphs": "none" if training.disable_cuda_graphs else "full",
        "master_weights": "fp32" if training.dtype == "float32" else "none",
        "offload": ["optimizer", "weights"] * training.enable_cpu_offload,
        "loss": "chunked"
        if hasattr(config.loss, "num_chunks")
        else "fused"
        if "loss" in compiled
        else "plain",
        "params": params,
    }


serve(probe)
