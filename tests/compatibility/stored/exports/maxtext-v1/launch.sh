#!/usr/bin/env bash
# For MaxText 0.2.5. Run it on every host; its arguments go to the trainer.
#
# Supply these as environment variables:
#   OUTPUT_DIR: a folder or bucket that every host can write (default: ./output)
#   RUN_NAME: the run's name (default: planned)
#   DATASET_TYPE: hf or grain; pass their keys and tokenizer_path too (default: synthetic)
#   STEPS: optimizer steps to run (default: 100)
#
# Set what does not affect cost yourself: RoPE base, activation, router scoring, learning rate.
#
# The next line tells `meshplan check` what the options cannot.
# meshplan: {"version": 1, "cluster": {"hardware": "tpu-v5p"}, "model": {"name": "llama-3-70b", "family": "llama"}}
set -eo pipefail

HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"

python3 -m maxtext.trainers.pre_train.train "$HERE/maxtext.yml" \
  run_name="${RUN_NAME:-planned}" base_output_directory="${OUTPUT_DIR:-$PWD/output}" \
  dataset_type="${DATASET_TYPE:-synthetic}" steps="${STEPS:-100}" "$@"
