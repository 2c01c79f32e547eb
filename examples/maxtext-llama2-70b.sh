#!/bin/bash
# MaxText on one slice of 256 TPU v5p chips.
#   meshplan check examples/maxtext-llama2-70b.sh --hardware tpu-v5p --chips 256

python3 -m maxtext.trainers.pre_train.train maxtext/configs/base.yml \
    model_name=llama2-70b run_name="$RUN_NAME" base_output_directory="$OUTPUT" \
    per_device_batch_size=2 max_target_length=4096 \
    ici_fsdp_parallelism=-1 ici_tensor_parallelism=8 remat_policy=full \
    dataset_type=synthetic steps=100
