#!/usr/bin/env bash
# For MaxText 0.2.5. Run it on every host; its arguments go to the trainer.
#
# Supply these as environment variables:
#   OUTPUT_DIR: a folder or bucket that every host can write (default: ./output)
#   RUN_NAME: the run's name (default: planned)
#   DATASET_TYPE: hf or grain; pass their keys and tokenizer_path too (default: synthetic)
#   CHECKPOINTS: true to save the model, which a trial of speed need not (default: false)
#   STEPS: optimizer steps to run (default: 100)
#
# This mesh splits an axis of the torus, so its collectives may be slower than priced.
# Set these yourself, as a job lacks them: learning rate, RoPE base, activation, router scoring.
#
# The next line tells `meshplan check` what the options cannot.
# meshplan: {"version": 1, "cluster": {"hardware": "tpu-v6e"}, "model": {"name": "llama-3-70b", "family": "llama"}, "recipe": {"optimizer": null, "master_weights": null, "optimizer_state": null, "gradients": null, "gradient_traffic": null, "loss": null, "cp_exchange": null, "offload": null}}
set -eo pipefail

HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
export LIBTPU_INIT_ARGS='--xla_enable_async_all_gather=true --xla_tpu_overlap_compute_collective_tc=true --xla_tpu_enable_data_parallel_all_reduce_opt=true --xla_tpu_data_parallel_opt_different_sized_ops=true --xla_tpu_enable_sparse_core_collective_offload_all_gather=true --xla_tpu_use_tc_device_shape_on_sc=true --xla_sc_disable_megacore_partitioning=true --xla_tpu_enable_async_collective_fusion_fuse_all_gather=false --xla_tpu_scoped_vmem_limit_kib=98304 --xla_tpu_use_minor_sharding_for_major_trivial_input=true --xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1'

python3 -m maxtext.trainers.pre_train.train "$HERE/maxtext.yml" \
  run_name="${RUN_NAME:-planned}" base_output_directory="${OUTPUT_DIR:-$PWD/output}" \
  enable_checkpointing="${CHECKPOINTS:-false}" \
  dataset_type="${DATASET_TYPE:-synthetic}" steps="${STEPS:-100}" "$@"
