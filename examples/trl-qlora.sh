#!/usr/bin/env bash
# QLoRA of Llama 3.1 8B on one GPU, with TRL's own command.
trl sft --num_processes 1 \
  --model_name_or_path meta-llama/Llama-3.1-8B --dtype bfloat16 \
  --dataset_name trl-lib/Capybara --max_length 4096 \
  --use_peft --lora_r 16 --lora_target_modules all-linear --load_in_4bit \
  --optim paged_adamw_8bit --learning_rate 2e-4 \
  --per_device_train_batch_size 2 --gradient_accumulation_steps 8 \
  --output_dir output
