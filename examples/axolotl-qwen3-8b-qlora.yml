# QLoRA of Qwen3 8B with Axolotl. Start it with: axolotl train axolotl-qwen3-8b-qlora.yml
base_model: Qwen/Qwen3-8B
datasets:
  - path: conversations.jsonl
    type: chat_template
output_dir: ./qwen3-8b-qlora

adapter: qlora
load_in_4bit: true
lora_r: 32
lora_alpha: 64
lora_target_linear: true

sequence_len: 8192
sample_packing: true
micro_batch_size: 4
gradient_accumulation_steps: 2
gradient_checkpointing: true
attn_implementation: flash_attention_2
bf16: auto

optimizer: adamw_torch_fused
learning_rate: 0.0002
num_epochs: 1
