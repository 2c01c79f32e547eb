# A model of under a million parameters on four ranks, for `meshplan run` on a laptop.
id: tiny
model: {name: tiny, layers: 4, hidden: 128, ffn: 384, heads: 8, kv_heads: 4, vocab: 256}
cluster:
  hardware: h100 # what `estimate` prices; `run` uses the machine that it is on
  chips: 4
workload:
  seq_len: 64
  global_batch: 16
  precision: fp32
layout:
  dp: 2
  pp: 2
  micro_batch: 4
stack:
  framework: fsdp
