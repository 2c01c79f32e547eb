"""Megatron's options that are not modelled, grouped by their effect on time and memory.

The names come from megatron-core 0.19.2, older releases, forks and wrappers. A * stands for any text. An
option that is in no list is unknown, and then `check` gives no verdict.
"""

from meshplan.launch_files.options import any_of

_DATA = """
*data-path *data-args-path data-cache-path data-impl split *-weighted-split-paths* mock-data *mmap*
*num-workers num-dataset-builder-threads dataloader-type dataloader-fast-* per-dataset-sequences-path
*-cache-path eod-mask-loss mid-level-dataset-surplus allow-ambiguous-pad-tokens fim-* reset-position-ids
reset-attention-mask no-data-sharding phase-transition-iterations mask-prob short-seq-prob sample-rate
enable-msc disable-msc train-data valid-data dataset train-mode max-padding-length data-parallel-random-init
goldfish-* cross-document-attention train-data-exact-num-epochs
"""
_TOKENIZER = """
tokenizer-* no-tokenizer-* disable-tokenizer-* tiktoken-* null-tokenizer-* vocab-file merge-file
vocab-extra-ids* extra-vocab-size make-vocab-size-divisible-by no-pad-vocab-size disable-pad-vocab-size
trust-remote-code chat-template sft-tokenizer-prompt-format patch-tokenizer-type hf-tokenizer-path
no-new-tokens
"""
_SCHEDULE = """
train-iters train-samples train-tokens epochs keep-last lr lr-* min-lr warmup decoupled-*
*opt-param-scheduler *-lr-scheduler *weight-decay weight-decay-* no-weight-decay-cond-type apply-wd-*
clip-grad adam-beta* adam-eps sgd-momentum lion-beta* muon-momentum muon-*nesterov muon-*scale-*
muon-coefficient-type muon-*lr seed init-method-* use-mup mup-* embedding-init-method-std no-initialization
use-cpu-initialization *loss-scale loss-scale-window hysteresis exit-* iterations-to-skip
skip-train-iteration-range kill-switch-* calculate-per-token-loss *-rng-tracker
"""
_CHECKPOINTS = """
save save-interval persistent-save-interval save-retain-interval load load-* no-save-* no-load-*
non-persistent-* finetune pretrained-checkpoint *ckpt* use-checkpoint-args
*use-tokenizer-model-from-checkpoint-args async-save async-strategy *strict-fsdp-dtensor-load
distrib-optim-fully-* replication* verify-integrity moe-use-upcycling universal-checkpoint
trigger-path
"""
_LOGS = """
log-* no-log-* disable-log-* logging-* tensorboard-* wandb-* *one-logger* app-tag-* timing-log-*
no-barrier-with-level-1-* config-logger-dir dump-param-* eval-* start-eval-at-iter full-validation
*validation-set* *straggler* profile profile-* use-pytorch-profiler pytorch-profiler-* record-*
memory-snapshot-path nvtx-ranges *flight-recorder-* codecarbon-dir moe-per-layer-logging
run-workload-inspector-server structured-logs* use-wandb
"""
_RUNNING = """
distributed-timeout-* distributed-backend local-rank lazy-mpu-init disable-gloo-process-groups
adlr-autoresume* inprocess-* enable-ft-package calc-ft-timeouts ft-* rerun-mode result-rejected-*
check-for-spiky-loss use-mcore-models enable-experimental manual-gc-* *-manual-gc-eval abort-on-unmet-*
onnx-safe inference-* no-inference-* CUDA-* DDP-impl
"""
# They change what is computed, but not how much.
_ARITHMETIC = """
max-position-embeddings rotary-* rope-* *yarn-* use-rope-scaling no-rope-freq mscale* mrope-section
beta-fast beta-slow original-max-position-embeddings norm-epsilon layernorm-epsilon apply-layernorm-1p
*query-key-layer-scaling openai-gelu squared-relu glu-linear-offset activation-func-clamp-value
attention-softmax-in-fp32 mtp-loss-* mtp-detach-heads apply-residual-connection-post-layernorm
moe-aux-loss-coeff moe-z-loss-coeff moe-input-jitter-eps moe-token-drop-policy
moe-router-load-balancing-type moe-router-pre-softmax moe-router-topk-scaling-factor
moe-router-score-function moe-router-dtype moe-router-enable-expert-bias moe-router-bias-*
moe-router-quantile-* moe-apply-probs-on-input dsa-indexer-loss-coeff dsa-indexer-rope-*
*dsa-indexer-scoring-relu dsa-indexer-k-norm-* fp8-margin fp8-interval fp8-amax-* is-hybrid-model
enable-shared-expert qk-clip-* ddp-average-in-collective
"""
# Only other programs use them, or only when a switch that is reported is on.
_IDLE = """
rl-* no-rl-* grpo-* langrl-* refit-method ict-* biencoder-* bert-load bert-embedder-type query-in-block-prob
use-one-sent-docs retriever-* embedding-path indexer-* output-bert-embeddings dino-* num-classes num-channels
*class*-fraction head-lr-mult swin-* mask-type mask-factor iter-per-epoch flash-decode *-for-prefill
cache-mla-latents max-tokens-to-oom use-legacy-static-engine decode-only-* enable-chunked-prefill
num-speculative-tokens use-same-sampling-* mamba-inference-* *-cuda-graph-inference relative-attention-*
moe-upcycling-granularity error-injection-* fault-injector-* max-seqlen-per-dp-cp-rank mtp-standalone
"""
_DEEPSPEED = """
steps-per-print wall-clock-breakdown gradient-clipping prescale-gradients fp16.* tensorboard.* wandb.*
csv-monitor.* flops-profiler.* comms-logger.* checkpoint.* optimizer.* scheduler.*
zero-allow-untested-optimizer create-moe-param-group moe-eval-capacity-factor moe-min-capacity
deepspeed-activation-checkpointing deepspeed-mpi sync-tp-duplicated-parameters
zero-optimization.stage3-gather-16bit-* zero-optimization.elastic-checkpoint
"""
_SWIFT = """
*dataset* load-from-cache-file streaming columns strict template system agent-template use-chat-template
model-type model-name model-author model-revision use-hf hub-token output-dir save-* add-version
create-checkpoint-symlink report-to swanlab-* max-epochs num-train-epochs merge-lora lora-alpha lora-dropout
lora-bias use-rslora truncation-strategy dataloader-num-workers dataloader-p* train-dataloader-shuffle
data-seed lazy-tokenize packing-num-proc torch-dtype add-non-thinking-prefix response-prefix enable-thinking
ddp-timeout ddp-backend max-shard-size check-model model mcore-model mcore-adapter adapters adapter-load
perform-initialization enable-*-loss metric-for-best-model
"""
HARMLESS = any_of(
    _DATA, _TOKENIZER, _SCHEDULE, _CHECKPOINTS, _LOGS, _RUNNING, _ARITHMETIC, _IDLE, _DEEPSPEED, _SWIFT
)

_COMMUNICATION = """
*tp-comm-* ddp-num-buckets ddp-bucket-size ddp-pad-* *align-grad-reduce *align-param-gather
*overlap-p2p-comm* overlap-param-gather-with-* use-ring-exchange-p2p pipeline-model-parallel-comm-backend
use-tp-pp-dp-mapping *sharp* high-priority-* nccl-communicator-config-path create-all-gather-group
no-async-tensor-model-parallel-allreduce no-scatter-gather-tensors-in-pipeline *contiguous-buffers-in-*ddp
symmetric-ar-type no-gradient-reduce-div-fusion suggested-communication-unit-size
megatron-fsdp-enable-fine-* hierarchical-context-parallel-sizes cp-comm-type moe-shared-expert-overlap
moe-router-num-groups moe-router-group-topk moe-router-topk-limited-* moe-*-num-sms* moe-hybridep-*
moe-permute-fusion-into-* overlap-dispatch-backward-* ddp-reduce-scatter-with-* batch-p2p-comm
disable-symmetric-registration fsdp-manual-registration no-use-layer-wise-param-layout zero-reduce-scatter
zero-reduce-bucket-size zero-allgather-bucket-size zero-optimization.reduce-scatter
zero-optimization.allgather-partitions zero-optimization.*.pin-memory use-pin-memory
zero-optimization.contiguous-gradients zero-contigious-gradients zero-optimization.round-robin-gradients
"""
_KERNELS = """
*gradient-accumulation-fusion *masked-softmax-fusion *bias-dropout-fusion no-rope-fusion
no-persist-layer-norm apply-rope-fusion fused-residual-rmsnorm mla-down-proj-fusion use-fused-*
use-te-activation-func disable-jit-fuser use-transformer-engine-op-fuser use-grouped-gemm-for-*
moe-single-grouped-* moe-*-interleave-size moe-router-fusion moe-router-padding-*
moe-use-legacy-grouped-gemm deterministic-mode batch-invariant-mode disable-bf16-reduced-*
first-last-layers-bf16 num-layers-at-*-in-bf16 *-fp8-wgrad fp8-output-proj cuda-graph-warmup-steps
optimizer-cuda-graph empty-unused-memory-level check-for-large-grads check-weight-hash-* train-sync-interval
gpu-sniff-* qk-clip qk-l2-norm muon-* no-pin-cpu-* use-torch-optimizer-for-cpu-offload
cpu-offloading-retain-* *clone-scatter-output-in-embedding *dsa-indexer-rotate-activation
recompute-num-layers *checkpoint-num-layers synchronize-each-layer sft padding-free disable-mem-efficient-ln
mlp-padding-free
"""
SPEED_ONLY = any_of(
    _COMMUNICATION, _KERNELS, "moe-routing-trace-* moe-ncclep-* moe-enable-routing-replay *kitchen-attention*"
)

SAVES_MEMORY = any_of("""
distribute-*-activations fine-grained-* offload-modules min-offloaded-tensor-size
activation-offload-fraction delay-offload-* delta-offload-* main-params-dtype exp-avg-*dtype
megatron-fsdp-main-params-dtype outer-dp-sharding-strategy enable-full-sharding-in-hsdp
*tensor-parallel-num-weight-shards recompute-modules moe-expert-capacity-factor moe-permute-fusion
moe-paged-stash* ep-overlap-early-* fp16-lm-cross-entropy mlp-chunks-for-training fp8-param-gather
mtp-use-repeated-layer freeze-* trainable-parameters* partition-activations checkpoint-in-cpu
contigious-checkpointing activation-checkpointing.* memory-centric-tiled-linear unpacked-samples
variable-seq-lengths curriculum-learning.*
""")

COSTS_MEMORY = any_of("""
logits-* moe-router-force-biased mamba-training-ssm-states-dtype
optimizer-offload-fraction fp32-residual-connection defer-embedding-wgrad-compute wgrad-deferral-limit
use-nccl-ub *fsdp-*double-buffer fsdp-db-* keep-fp8-transpose-cache* ddp-param-name-patterns-*
microbatch-group-size-* disable-mamba-mem-eff-path dsa-kernel-backend data-types.grad-accum-dtype
modules-to-save vision-* img-* patch-dim max-pixels
zero-optimization.*-bucket-size zero-optimization.sub-group-size zero-optimization.*max-live-*
zero-optimization.*max-reuse-* zero-optimization.*param-persistence-*
""")
