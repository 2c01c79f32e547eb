version: 1
model: llama-3.2-1b
cluster: {hardware: h100, chips: 8}
trainers: [megatron]
layout: {pp: 1}
stack: {year: 2026}
recipe: {optimizer_state: bf16}
phases:
  - {name: main, tokens: 100B, seq_len: 4096, batch: 256, precision: fp8}
  - {name: long, tokens: 10B, seq_len: 32768, document_len: 8192, batch_tokens: 2Mi}
