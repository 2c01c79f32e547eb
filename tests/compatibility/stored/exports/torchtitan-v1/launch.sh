#!/usr/bin/env bash
# For torchtitan 0.3.0. Run it on each of 32 nodes; its arguments go to the trainer.
#
# Supply these as environment variables:
#   TOKENIZER: a folder with a Hugging Face tokenizer (default: ./assets/hf)
#   DATASET: a data set that torchtitan knows (default: c4)
#   MASTER_ADDR: the first node's address, on every node
#   STEPS: optimizer steps to run (default: 100)
#
# Set what does not affect cost yourself: RoPE base, activation, router scoring, learning rate.
#
# The next line tells `meshplan check` what the options cannot.
# meshplan: {"version": 1, "cluster": {"hardware": "h100"}, "model": {"name": "llama-3-70b", "family": "llama"}}
set -eo pipefail

HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True

[ -n "${MASTER_ADDR:-}" ] || echo "MASTER_ADDR is unset: taking this for the first node." >&2
MASTER_ADDR="${MASTER_ADDR:-$(hostname)}"
export PYTHONPATH="$HERE${PYTHONPATH:+:$PYTHONPATH}"

torchrun --nnodes 32 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR":"${MASTER_PORT:-29500}" \
  -m torchtitan.train --module planned_model --config planned \
  --training.seq_len 8192 \
  --training.mixed_precision_param bfloat16 \
  --parallelism.spmd_backend partial_dtensor \
  --parallelism.data_parallel_replicate_degree 1 \
  --parallelism.data_parallel_shard_degree 16 \
  --parallelism.fsdp_reshard_after_forward default \
  --parallelism.tensor_parallel_degree 8 \
  --parallelism.context_parallel_degree 1 \
  --parallelism.pipeline_parallel_degree 2 \
  --parallelism.expert_parallel_degree 1 \
  --parallelism.pipeline_parallel_schedule 1F1B \
  --parallelism.pipeline_parallel_microbatch_size 1 \
  --parallelism.pipeline_parallel_first_stage_less_layers 0 \
  --parallelism.pipeline_parallel_last_stage_less_layers 1 \
  --training.global_batch_size 512 \
  --training.local_batch_size 32 \
  --training.disable_cuda_graphs \
  --compile.enable \
  --compile.enable_async_tensor_parallel \
  --hf_assets_path "${TOKENIZER:-./assets/hf}" --dataloader.dataset "${DATASET:-c4}" \
  --training.steps "${STEPS:-100}" "$@" \
  activation-checkpoint:none
