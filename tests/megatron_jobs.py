"""Seeded Megatron jobs with random layouts and recipes."""

import random
from contextlib import suppress

from jobs import job

from meshplan.errors import InputError
from meshplan.trainers.refusal import refusal

CHIPS = {
    "v100-32gb": ["fp16", "fp32"],
    "a100-80gb": ["bf16", "fp16"],
    "h100": ["bf16", "fp8", "fp8-block"],
    "gb200": ["bf16", "fp8", "mxfp8", "nvfp4"],
}
CHANGES = [
    *({key: size} for key in ("tp", "cp", "pp", "ep", "etp", "micro_batch") for size in (2, 4)),
    *({"zero": stage} for stage in (0, 2, 3)),
    *({"optimizer": name} for name in ("muon", "lion", "sgd")),
    *({"dispatcher": name, "ep": 4} for name in ("allgather", "deepep", "hybridep")),
    *({"cp_exchange": name, "cp": 2} for name in ("ring", "all-gather", "all-to-all")),
    *({"offload": name} for name in ("optimizer", "activations", "weights")),
    *({"recompute_modules": names} for names in ("attention", "norms,activation", "mla_up", "mlp", "moe")),
    *({"recompute_layers": count} for count in (1, 2, 4)),
    *({key: name} for key in ("gradients", "gradient_traffic") for name in ("fp32", "bf16")),
    *({"optimizer_state": name} for name in ("bf16", "8bit")),
    *({"cuda_graphs": name} for name in ("partial", "full")),
    *({"loss": name} for name in ("plain", "chunked")),
    *({"attention": name} for name in ("naive", "flash2", "flash3")),
    *({key: True} for key in ("fp8_weights", "fp8_attention", "tp_overlap", "reduce_each_microbatch")),
    *({key: False} for key in ("fused_kernels", "loss_parallel", "dp_overlap", "sp")),
    {"pp": 2, "vpp": 2},
    {"shard": 2},
    {"offload": "activations", "offload_share": 0.5},
    {"recompute": "full"},
    {"recompute": "selective"},
    {"ep_overlap": True, "ep": 2},
    {"expert_kernels": "looped"},
    {"routing": "balanced"},
    {"capacity_factor": 1.25},
    {"document_len": 300},
    {"master_weights": "none"},
    {"lora": 8},
]


def random_jobs(models, count, seed, tries=14):
    """Each starts plain, and keeps those of some random changes that Megatron's rules accept."""
    rng = random.Random(seed)
    for index in range(count):
        model, hardware = models[index % len(models)], rng.choice(list(CHIPS))
        fixed = model, hardware, 32, 1024, 256, rng.choice(CHIPS[hardware])
        keys, last = {}, None
        for change in [{}, {"expert_kernels": "looped"}, *rng.sample(CHANGES, tries)]:
            if last and change == {"expert_kernels": "looped"} and not keys and rng.random() < 0.9:
                continue
            with suppress(InputError):
                changed = job(*fixed, **keys | change)
                if refusal(changed, "megatron") is None:
                    keys, last = keys | change, changed
        if last:
            yield last
