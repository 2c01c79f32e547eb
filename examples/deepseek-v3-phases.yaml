# The pre-training of DeepSeek-V3, from its report (arXiv 2412.19437): 14.8T tokens on 2,048 H800.
# The batch rose from 3,072 to 15,360 over the first 469B. The report gives no steps, so these three are ours.
version: 1
model: deepseek-v3
cluster: {hardware: h800, chips: 2048}
phases:
  - {name: ramp 1, tokens: 156B, seq_len: 4096, batch: 3072, precision: fp8-block}
  - {name: ramp 2, tokens: 156B, batch: 7680}
  - {name: ramp 3, tokens: 157B, batch: 12288}
  - {name: main, tokens: 14331B, batch: 15360}
