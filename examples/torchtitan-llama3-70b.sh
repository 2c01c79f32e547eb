#!/bin/bash
# torchtitan's own Llama 3 70B configuration on 16 nodes.
#   meshplan check examples/torchtitan-llama3-70b.sh --hardware h100

torchrun --nnodes 16 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "$HEAD_NODE:29500" \
    -m torchtitan.train --module llama3 --config llama3_70b \
    --training.local_batch_size 4 --training.global_batch_size 256 \
    activation-checkpoint:full
