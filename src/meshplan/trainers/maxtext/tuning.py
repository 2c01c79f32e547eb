"""The libtpu flags and kernel tiles of Google's recipes, to whose speed the cost model is fitted.

Paths are in MaxText 0.2.5.
"""

from math import gcd

from meshplan.launch_files.options import Settings
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job

# configs/tpu/v5e, v5p and v6e: overlap collectives with matmuls, including reductions between slices.
_OVERLAP = (
    "xla_enable_async_all_gather=true",
    "xla_tpu_overlap_compute_collective_tc=true",
    "xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "xla_tpu_data_parallel_opt_different_sized_ops=true",
)
# Those recipes also fuse gathers into matmuls, which libtpu 0.0.46 refuses on any chip but v5e.
_FUSED_GATHERS = (
    "xla_tpu_enable_async_collective_fusion=true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps=true",
)
# configs/tpu/v5p/32b.sh runs them on the SparseCores instead.
_SPARSE_CORE_GATHERS = (
    "xla_tpu_enable_sparse_core_collective_offload_all_gather=true",
    "xla_tpu_use_tc_device_shape_on_sc=true",
    "xla_sc_disable_megacore_partitioning=true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather=false",
)
_LIBTPU_FLAGS = {
    "tpu-v4": ("xla_enable_async_all_gather=true",),
    "tpu-v5e": (*_OVERLAP, *_FUSED_GATHERS),
    "tpu-v5p": (
        *_OVERLAP,
        *_SPARSE_CORE_GATHERS,
        "xla_tpu_megacore_fusion_allow_ags=false",
        "xla_enable_async_collective_permute=true",
        "xla_tpu_enable_ag_backward_pipelining=true",
    ),
    # configs/tpu/v6e/gpt3_175b.sh: more on-chip memory for a kernel, and layouts that suit reduce-scatter.
    "tpu-v6e": (
        *_OVERLAP,
        *_SPARSE_CORE_GATHERS,
        "xla_tpu_scoped_vmem_limit_kib=98304",
        "xla_tpu_use_minor_sharding_for_major_trivial_input=true",
        "xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1",
    ),
    # trainers/pre_train/scripts/olmo/run_olmo3_7b_stage1.sh: the other collectives move there too.
    "tpu-v7": (
        *_SPARSE_CORE_GATHERS,
        "xla_tpu_scoped_vmem_limit_kib=65536",
        "xla_tpu_bf16_emission_mode=NATIVE_EMISSION",
        "xla_tpu_enable_sparse_core_collective_offload_all_reduce=true",
        "xla_tpu_enable_sparse_core_collective_offload_2d_all_gather=true",
        "xla_tpu_enable_sparse_core_collective_offload_reduce_scatter=true",
    ),
}
# trainers/post_train/distillation/scripts/run_distill_xpk.sh: many copies to the host in flight at once.
_OFFLOAD_FLAGS = ("xla_tpu_host_transfer_overlap_limit=24", "xla_max_concurrent_host_send_recv=100")

_LARGE_TILE_CHIPS = ("tpu-v6e", "tpu-v7")  # the recipes for the older chips keep the stock tiles
STOCK_TILE, _LARGE_TILE = 512, 2048
_USUAL_HEAD_BYTES = 2 * 128
ATTENTION_TILES = tuple(
    f"sa_block_{name}"
    for name in ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
)
_KERNEL_CHOICES = {
    **dict.fromkeys(("use_iota_embed", "use_tokamax_splash", "sa_use_fused_bwd_kernel"), "true"),
    "dq_reduction_steps": "3",
}


def libtpu_flags(job: Job, chip: Hardware) -> str:
    flags = (*_LIBTPU_FLAGS.get(chip.name, ()), *(_OFFLOAD_FLAGS if job.recipe.offload else ()))
    return " ".join(f"--{flag}" for flag in flags)


def _attention_tile(job: Job, chip: Hardware) -> int:
    """It must divide a chip's part of the sequence, and wide heads must still fit in the on-chip memory."""
    model = job.model
    head = model.mla.nope_dim + model.mla.rope_dim if model.mla else model.head_dim
    head_bytes = head * (4 if job.workload.precision == "fp32" else 2)
    largest = _LARGE_TILE if chip.name in _LARGE_TILE_CHIPS else STOCK_TILE
    if head_bytes > 1.5 * _USUAL_HEAD_BYTES and largest > STOCK_TILE:
        largest //= 2
    return gcd(largest, job.workload.seq_len // job.layout.cp)


def tuning_settings(job: Job, chip: Hardware) -> Settings:
    # In a pipeline, the embedding's one-hot input would be kept for the whole batch.
    settings: Settings = {"use_iota_embed": job.layout.pp == 1}
    if job.stack.attention == "naive":
        return settings
    tile = _attention_tile(job, chip)
    settings |= dict.fromkeys(ATTENTION_TILES, tile)
    if (job.model.window or tile) < tile > STOCK_TILE:  # a tile wider than the window is mostly masked out
        settings |= {f"local_{name}": STOCK_TILE for name in ATTENTION_TILES}
    needs_tokamax = job.model.sparse or (job.layout.cp > 1 and job.recipe.cp_exchange != "all-gather")
    if chip.name in _LARGE_TILE_CHIPS or needs_tokamax:
        # One fused backward kernel. It keeps three partial gradients of the queries, not one for each tile.
        settings |= {"use_tokamax_splash": True, "dq_reduction_steps": 3}
    return settings


def is_tuned(option: str, value: str, chip: Hardware, tokens: int) -> bool:
    """Whether an option is set as in the recipes. `tokens` is a chip's part of a sequence."""
    name, value = option.replace("-", "_").removeprefix("local_"), value.lower()
    if name in ATTENTION_TILES:
        larger = (_LARGE_TILE // 2, _LARGE_TILE) if chip.name in _LARGE_TILE_CHIPS else ()
        return any(value == str(gcd(tile, tokens)) for tile in (STOCK_TILE, *larger))
    return _KERNEL_CHOICES.get(name) == value
