"""Launches from a text, for the tests of `check`."""

from pathlib import Path

from meshplan.catalog.models import model_named
from meshplan.handoff.launch import parse_launch
from meshplan.launch_files.config_format import Given

EXAMPLES = Path(__file__).parents[2] / "examples"
QWEN = EXAMPLES / "megatron-qwen3-30b-a3b.sh"
GPT = (
    "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --vocab-size 50304 "
    "--max-position-embeddings 2048 --micro-batch-size 2 --global-batch-size 64 --fp16"
)
LLAMA = {"model": model_named("llama-3-8b"), "seq_len": 4096}


def launch(text, name="train.sh", files=(), hardware="h100", chips=None, **more):
    cluster = {"hardware": hardware} | ({"chips": chips} if chips else {})
    files = dict(files)
    return parse_launch(
        text,
        name,
        Given(cluster=cluster, **more),
        lambda path: (path, files[path]) if path in files else None,
    )
