import os
from math import prod

# Before anything is imported: no accelerator, and no cloud client.
os.environ.update(JAX_PLATFORMS="cpu", DECOUPLE_GCLOUD="TRUE")

from maxtext.configs import pyconfig
from maxtext.utils.max_utils import fill_unspecified_mesh_axes
from probing import serve

_OFFLINE = [
    "skip_jax_distributed_system=true",
    "jax_cache_dir=''",
    "log_config=false",
    "internal_compile=true",
]
_POLICIES = {"minimal_with_context": "none", "minimal": "selective", "full": "full"}


def probe(launch):
    """MaxText asks the machine for its devices and slices, so the case states them."""
    devices, slices = int(os.environ["PROBE_DEVICES"]), int(os.environ["PROBE_SLICES"])
    machine = [f"internal_compile_num_devices={devices}", f"num_slices={slices}"]
    assert launch[:2] == ["-m", "maxtext.trainers.pre_train.train"]
    config = pyconfig.initialize_pydantic(["train", *launch[2:], *_OFFLINE, *machine])
    within = fill_unspecified_mesh_axes(list(config.ici_parallelism), devices // slices, "ICI")
    across = fill_unspecified_mesh_axes(list(config.dcn_parallelism), slices, "DCN")
    mesh = {axis: prod(sizes) for axis, *sizes in zip(config.mesh_axes, within, across, strict=True)}
    pp, cores = mesh["stage"], int(os.environ["PROBE_DEVICES_PER_CHIP"])
    dp = mesh["data"] * mesh["fsdp"] * mesh["expert"]
    microbatches = config.num_pipeline_microbatches if pp > 1 else 1
    assert config.micro_batch_size_to_train_on % (dp * microbatches) == 0
    assert pp == 1 or config.num_pipeline_repeats == 1
    layers = config.num_decoder_layers * (2 if config.decoder_block.value == "gemma2" else 1)
    return {
        "dp": dp // cores,
        "tp": mesh["tensor"],
        "cp": mesh["context"],
        "pp": pp,
        "ep": mesh["expert"],
        "shard": mesh["fsdp"] * mesh["expert"] // cores,
        "stages": [layers // pp] * pp,
        "micro_batch": config.micro_batch_size_to_train_on * cores // (dp * microbatches),
        "global_batch": config.global_batch_size_to_train_on,
        "seq_len": config.max_target_length,
        "recompute": _POLICIES[config.remat_policy],
        "precision": "fp8"
        if config.quantization
        else {"bfloat16": "bf16", "float32": "fp32"}[config.dtype.value],
        "widths": [config.emb_dim, config.num_query_heads, config.vocab_size, config.num_experts],
    }


serve(probe)
