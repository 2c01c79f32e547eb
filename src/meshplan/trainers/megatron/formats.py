"""The files that start Megatron-LM."""

import re
from typing import Any

from meshplan.launch_files.config_format import ConfigFormat, Exporter
from meshplan.launch_files.options import key_of
from meshplan.trainers.megatron.layout import DEGREES
from meshplan.trainers.megatron.read import read, settings_for
from meshplan.trainers.megatron.shape import lacks
from meshplan.trainers.megatron.write import canonical, write

_HARMLESS = re.compile(
    r"^(data-(path|args|cache|impl)|(train|valid|test)-(data|iters|samples)|split$|mock-data|tokenizer|tiktoken"
    r"|vocab-(file|extra)|merge-file|make-vocab|num-(workers|dataset)|dataloader|no-(mmap|create-attention)"
    r"|(min-|decoupled-)?lr|override-opt|weight-decay|clip-grad|adam-|init-me|seed|(no-)?(load|save)|ckpt|dist-ckpt"
    r"|auto-detect|async-save|finetune|pretrained|use-(dist-ckpt|checkpoint|mcore|flash-attn|rope|cpu-init)|eval-"
    r"|exit-|(no-)?log-|tensorboard|wandb|timing|distributed-(backend|timeout)|rotary|rope|yarn|mscale"
    r"|norm-epsilon|layernorm-eps|max-position|no-position|apply-layernorm|(no-)?check-for|manual-gc|trust-remote"
    r"|(initial-|min-)?loss-scale|hysteresis|attention-softmax|no-masked-softmax|accumulate-allreduce|eod-mask"
    r"|calculate-per-token|moe-(aux|z-loss|per-layer|router-(?!topk$))|mtp-loss|fp8-(amax|margin|inter|recipe)"
    r"|init-model|squared-relu|openai-gelu|enable-experimental|ddp-|profile|no-gradient-accumulation-fusion|no-use-layer-wise|CUDA)"
)


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    names = {key_of(word.partition("=")[0]) for word in words if word.startswith("--")}
    own = {"num-layers", "hidden-size", "seq-length", "micro-batch-size", *map(key_of, DEGREES.values())}
    return len(names & own) >= 2 or any(
        re.search(r"(^|/)pretrain_(gpt|mamba)\.py$", word) for word in words[1:]
    )


FORMATS = (ConfigFormat("Megatron", "megatron", _recognises, read, settings_for, _HARMLESS, priority=50),)
EXPORTER = Exporter(lacks, write, canonical)
