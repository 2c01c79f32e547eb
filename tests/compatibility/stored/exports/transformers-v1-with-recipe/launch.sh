#!/usr/bin/env bash
# For Transformers 5.27.1. Run it on one node; its arguments go to the trainer.
#
# Supply these as environment variables:
#   MODEL: a folder or Hugging Face id with weights, or empty for random ones (default: meta-llama/Meta-Llama-3-70B)
#   MODEL_CONFIG: for random weights, the model's config.json or Hugging Face id (default: config.json)
#   DATA_PATH: a text, JSON Lines, CSV or Parquet file, or a dataset (default: random tokens)
#   TOKENIZER: a Hugging Face tokenizer (default: the model's own)
#   STEPS: optimizer steps to run (default: 100)
#
# It needs: pip install transformers==5.27.1 trl==1.20.0 accelerate==1.16.0 peft==0.22.0 bitsandbytes liger-kernel
# Set these yourself, as a job lacks them: learning rate, RoPE base, activation, router scoring.
#
# The next line tells `meshplan check` what the options cannot.
# meshplan: {"version": 1, "cluster": {"hardware": "rtx-4090"}, "model": {"name": "llama-3-70b"}, "recipe": {"sharded_by": null, "optimizer": null, "master_weights": null, "optimizer_state": null, "gradients": null, "gradient_traffic": null, "cp_exchange": null}}
set -eo pipefail

HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True

accelerate launch --config_file "$HERE/accelerate.yaml" \
  "$HERE/planned_train.py" \
  --model_name_or_path="${MODEL-meta-llama/Meta-Llama-3-70B}" \
  --config_name="${MODEL_CONFIG:-$HERE/config.json}" \
  --max_length 2048 \
  --per_device_train_batch_size 8 \
  --gradient_accumulation_steps 1 \
  --dtype bfloat16 \
  --bf16 true \
  --optim adamw_torch_fused \
  --use_peft true \
  --lora_r 16 \
  --lora_alpha 32 \
  --lora_dropout 0 \
  --lora_target_modules all-linear \
  --adapter_dtype float32 \
  --load_in_4bit true \
  --use_bnb_nested_quant true \
  --bnb_4bit_quant_storage bfloat16 \
  --attn_implementation sdpa \
  --activation_checkpointing false \
  --activation_offloading true \
  --chunked_loss true \
  --use_liger_kernel true \
  --accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}' \
  --tokenizer_name="${TOKENIZER:-}" --data_path="${DATA_PATH:-}" \
  --max_steps "${STEPS:-100}" --logging_steps 1 --output_dir output "$@"
