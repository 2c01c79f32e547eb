# Llama 3 8B on two nodes of H100s. Omitted keys get their defaults.
id: llama-8b
model: llama-3-8b
cluster:
  hardware: h100
  chips: 16
workload:
  seq_len: 8192
  global_batch: 128
layout:
  tp: 2
  micro_batch: 1
stack:
  framework: megatron
