#!/usr/bin/env bash
# For Megatron 0.19.2. Run it on each of 8 nodes; its arguments go to the trainer.
#
# Supply these as environment variables:
#   MEGATRON_DIR: a checkout of Megatron-LM, with Transformer Engine, DeepEP installed (default: .)
#   DATA_PATH: the prefix of your preprocessed data (default: mock data)
#   TOKENIZER: a Hugging Face tokenizer, if DATA_PATH is set
#   MASTER_ADDR: the first node's address, on every node
#   STEPS: optimizer steps to run (default: 100)
#
# Set these yourself, as a job lacks them: learning rate, RoPE base, activation, router scoring.
#
# The next line tells `meshplan check` what the options cannot.
# meshplan: {"version": 1, "cluster": {"hardware": "h100"}, "model": {"name": "qwen3-30b-a3b", "family": "qwen3_moe"}, "recipe": {"optimizer": null, "master_weights": null, "gradients": null, "gradient_traffic": null, "loss": null, "fused_kernels": null, "expert_kernels": null, "routing": null, "offload": null}}
set -eo pipefail

export CUDA_DEVICE_MAX_CONNECTIONS=32
export NCCL_GRAPH_REGISTER=0
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True

[ -n "${MASTER_ADDR:-}" ] || echo "MASTER_ADDR is unset: taking this for the first node." >&2
MASTER_ADDR="${MASTER_ADDR:-$(hostname)}"
if [ -n "${DATA_PATH:-}" ]; then
  DATA=(--data-path "$DATA_PATH" --split 990,9,1
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER:?}")
else
  echo "DATA_PATH is unset: training on mock data." >&2
  DATA=(--mock-data --tokenizer-type NullTokenizer)
fi

torchrun --nnodes 8 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR":"${MASTER_PORT:-29500}" \
  "${MEGATRON_DIR:-.}/pretrain_gpt.py" \
  --num-layers 48 \
  --hidden-size 2048 \
  --ffn-hidden-size 6144 \
  --num-attention-heads 32 \
  --qk-layernorm \
  --group-query-attention \
  --num-query-groups 4 \
  --kv-channels 128 \
  --vocab-size 151936 \
  --untie-embeddings-and-output-weights \
  --swiglu \
  --normalization RMSNorm \
  --disable-bias-linear \
  --position-embedding-type rope \
  --max-position-embeddings 4096 \
  --num-experts 128 \
  --moe-router-topk 8 \
  --moe-ffn-hidden-size 768 \
  --seq-length 4096 \
  --tensor-model-parallel-size 1 \
  --context-parallel-size 1 \
  --pipeline-model-parallel-size 2 \
  --expert-model-parallel-size 16 \
  --expert-tensor-parallel-size 1 \
  --pipeline-model-parallel-layout 'Et*4|(t*5|)*2(t*4|)*8ttL' \
  --micro-batch-size 2 \
  --global-batch-size 512 \
  --use-distributed-optimizer \
  --overlap-grad-reduce \
  --overlap-param-gather \
  --bf16 \
  --fp8-format hybrid \
  --fp8-recipe tensorwise \
  --optimizer adam \
  --use-precision-aware-optimizer \
  --exp-avg-dtype bf16 \
  --exp-avg-sq-dtype bf16 \
  --no-create-attention-mask-in-dataloader \
  --fp8-param-gather \
  --cross-entropy-loss-fusion \
  --moe-permute-fusion \
  --moe-router-fusion \
  --cuda-graph-impl transformer_engine \
  --cuda-graph-modules attn moe_router moe_preprocess \
  --moe-token-dispatcher-type flex \
  --moe-flex-dispatcher-backend deepep \
  --moe-router-dtype fp32 \
  --moe-grouped-gemm \
  --overlap-moe-expert-parallel-comm \
  --delay-wgrad-compute \
  --moe-router-load-balancing-type aux_loss \
  --moe-aux-loss-coeff 0.01 \
  --transformer-impl transformer_engine \
  --attention-dropout 0.0 \
  --hidden-dropout 0.0 \
  --manual-gc \
  --manual-gc-interval 100 \
  --lr 3e-4 --train-iters "${STEPS:-100}" --eval-interval 1000 --eval-iters 0 \
  --log-interval 1 --log-throughput \
  "${DATA[@]}" "$@"
