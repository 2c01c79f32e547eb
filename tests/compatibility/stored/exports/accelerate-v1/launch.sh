#!/usr/bin/env bash
# For Accelerate 1.16.0. Run it on each of 2 nodes; its arguments go to the trainer.
#
# Supply these as environment variables:
#   TRAIN_SCRIPT: a script with the arguments of transformers' example run_clm.py (default: that)
#   MODEL_CONFIG: the model's config.json or Hugging Face id (default: config.json)
#   TOKENIZER: a Hugging Face tokenizer (default: ./tokenizer)
#   DATA_PATH: a text file to train on (default: train.txt)
#   MASTER_ADDR: the first node's address, on every node
#   NODE_RANK: this node's number from 0 (default: Slurm's)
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

accelerate launch --config_file "$HERE/accelerate.yaml" --machine_rank "${NODE_RANK:-${SLURM_NODEID:-0}}" --main_process_ip "$MASTER_ADDR" --main_process_port "${MASTER_PORT:-29500}" \
  "${TRAIN_SCRIPT:-run_clm.py}" \
  --config_name "${MODEL_CONFIG:-$HERE/config.json}" \
  --block_size 4096 \
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps 4 \
  --bf16 \
  --tokenizer_name "${TOKENIZER:-tokenizer}" --train_file "${DATA_PATH:-train.txt}" \
  --do_train --max_steps "${STEPS:-100}" --output_dir output "$@"
