#!/bin/bash
# A launch through xpk, which takes the whole training command as one word.
export RUN="trial-$(date +%s)"

FLAGS=" \
  --xla_tpu_scoped_vmem_limit_kib=65536 \
  --xla_tpu_enable_sparse_core_collective_offload_all_gather=true "

ARGUMENTS="\
model_name=llama3.1-70b \
per_device_batch_size=2.0 \
max_target_length=8192 \
ici_fsdp_parallelism=-1 \
dcn_data_parallelism=-1 \
remat_policy=custom \
decoder_layer_input=offload \
context=offload \
query_proj=offload \
key_proj=offload \
value_proj=offload \
attention='flash' \
sa_block_q=2048 \
sa_q_layout=SEQ_MINOR \
use_tokamax_splash=True \
dataset_type=synthetic \
base_output_directory=${BUCKET} \
run_name=${RUN}"

xpk workload create \
  --cluster="$CLUSTER" \
  --device-type=tpu7x-4x4x4 \
  --num-slices=2 \
  --workload="${RUN}" \
  --command="set -e && export LIBTPU_INIT_ARGS='${FLAGS}' && \
python3 -m MaxText.train MaxText/configs/base.yml ${ARGUMENTS} 2>&1 | tee train.log && echo steps=1"
