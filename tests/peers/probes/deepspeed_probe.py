import json
from pathlib import Path

import deepspeed.comm
from deepspeed.runtime.config import DeepSpeedConfig
from probing import script_arguments, serve, torchrun


def probe(launch):
    world, arguments = torchrun(launch)
    script = script_arguments(arguments)
    deepspeed.comm.get_rank, deepspeed.comm.get_world_size = (lambda *_: 0), (lambda *_, **__: world)
    config = DeepSpeedConfig(json.loads(Path(script.deepspeed).read_text()))
    assert config.train_micro_batch_size_per_gpu == script.per_device_train_batch_size
    assert config.gradient_accumulation_steps == script.gradient_accumulation_steps
    half = {"bf16": config.bfloat16_config.enabled, "fp16": config.float16_config.enabled}
    assert half == {"bf16": script.bf16, "fp16": script.fp16}
    return {
        "chips": config.world_size,
        "dp": config.world_size,
        "zero": int(config.zero_optimization_stage),
        "micro_batch": config.train_micro_batch_size_per_gpu,
        "global_batch": config.train_batch_size,
        "seq_len": script.block_size,
        "recompute": "full" if script.gradient_checkpointing else "none",
        "precision": next((name for name in half if half[name]), "fp32"),
    }


serve(probe)
