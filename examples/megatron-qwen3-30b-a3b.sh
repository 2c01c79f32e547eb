#!/bin/bash
#SBATCH --job-name=qwen3-30b-a3b
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --time=48:00:00

# A Megatron script that runs out of memory on 32 H100s. To see why, and what to change:
#   meshplan check examples/megatron-qwen3-30b-a3b.sh --hardware h100

set -eo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1

GPUS_PER_NODE=8
NNODES=${SLURM_NNODES:-1}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
CHECKPOINT_PATH=${1:-checkpoints/qwen3-30b-a3b}

TP=${TP:-1}
PP=${PP:-1}
EP=${EP:-8}
SEQ_LEN=8192
MBS=2
GBS=$((4 * 1024 * 1024 / SEQ_LEN))  # 4Mi tokens a step

MODEL_ARGS=(
    --num-layers 48
    --hidden-size 2048
    --ffn-hidden-size 6144
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 4
    --kv-channels 128
    --qk-layernorm
    --normalization RMSNorm
    --norm-epsilon 1e-6
    --swiglu
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --position-embedding-type rope
    --rotary-base 1000000
    --seq-length $SEQ_LEN
    --max-position-embeddings 40960
    --attention-dropout 0.0
    --hidden-dropout 0.0
)

MOE_ARGS=(
    --num-experts 128
    --moe-router-topk 8
    --moe-ffn-hidden-size 768
    --moe-aux-loss-coeff 1e-3
    --moe-grouped-gemm
    --moe-permute-fusion
    --moe-token-dispatcher-type alltoall
    # --moe-layer-recompute
)

PARALLEL_ARGS="--tensor-model-parallel-size $TP \
    --pipeline-model-parallel-size $PP \
    --expert-model-parallel-size $EP \
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
if [ "$TP" -gt 1 ]; then
    PARALLEL_ARGS="$PARALLEL_ARGS --sequence-parallel"
fi

LOGGING_ARGS=(--log-interval 10 --log-throughput --save "$CHECKPOINT_PATH" --save-interval 2000)
if [ -n "${WANDB_API_KEY}" ]; then
    LOGGING_ARGS+=(--wandb-project qwen3 --wandb-exp-name "$SLURM_JOB_NAME")
fi

srun torchrun --nnodes "$NNODES" --nproc_per_node $GPUS_PER_NODE \
    --rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR:29500" \
    pretrain_gpt.py \
    "${MODEL_ARGS[@]}" "${MOE_ARGS[@]}" $PARALLEL_ARGS "${LOGGING_ARGS[@]}" \
    --micro-batch-size $MBS \
    --global-batch-size $GBS \
    --bf16 \
    --cross-entropy-loss-fusion \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --train-iters 50000 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen3-30B-A3B \
    --data-path "$DATA_PATH" --split 990,9,1 --eval-interval 1000 \
    2>&1 | tee "train-$(date +%F).log"
