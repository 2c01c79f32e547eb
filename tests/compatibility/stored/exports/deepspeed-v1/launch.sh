#!/usr/bin/env bash
# For DeepSpeed 0.19.8. Run it on each of 2 nodes; its arguments go to the trainer.
#
# Supply these as environment variables:
#   TRAIN_SCRIPT: a script with the arguments of transformers' example run_clm.py (default: that)
#   MODEL_CONFIG: the model's config.json or Hugging Face id (default: config.json)
#   TOKENIZER: a Hugging Face tokenizer (default: ./tokenizer)
#   DATA_PATH: a text file to train on (default: train.txt)
#   MASTER_ADDR: the first node's address, on every node
#   STEPS: optimizer steps to run (default: 100)
#
# Set what does not affect cost yourself: RoPE base, activation, router scoring, learning rate.
#
# The next line tells `meshplan check` what the options cannot.
# meshplan: {"version": 1, "cluster": {"hardware": "h100"}, "model": {"name": "llama-3-8b"}}
set -eo pipefail

HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True

[ -n "${MASTER_ADDR:-}" ] || echo "MASTER_ADDR is unset: taking this for the first node." >&2
MASTER_ADDR="${MASTER_ADDR:-$(hostname)}"

torchrun --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR":"${MASTER_PORT:-29500}" \
  "${TRAIN_SCRIPT:-run_clm.py}" \
  --deepspeed "$HERE/ds_config.json" \
  --config_name "${MODEL_CONFIG:-$HERE/config.json}" \
  --block_size 4096 \
  --per_device_train_batch_size 1 \
  --gradient_accumulation_steps 8 \
  --bf16 \
  --tokenizer_name "${TOKENIZER:-tokenizer}" --train_file "${DATA_PATH:-train.txt}" \
  --do_train --max_steps "${STEPS:-100}" --output_dir output "$@"
