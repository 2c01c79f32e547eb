"""Small jobs for the engine's tests."""

from math import prod

from meshplan.spec.job import Job

DENSE = {"layers": 4, "hidden": 32, "ffn": 80, "heads": 4, "kv_heads": 2, "head_dim": 8, "vocab": 256}
SPARSE = DENSE | {"moe": {"experts": 4, "top_k": 2, "expert_ffn": 16, "shared_ffn": 24, "dense_layers": 1}}
# Every option at once, and a vocabulary that no degree divides.
ORNATE = DENSE | {
    "vocab": 257,
    "tied": True,
    "gated": False,
    "window": 5,
    "window_layers": 2,
    "traits": ["qkv_bias", "out_bias", "ffn_bias", "head_qk_norm"],
}
GATED_SHARE = SPARSE | {"gated": False, "traits": ["shared_expert_gate"]}
MODELS = {"dense": DENSE, "sparse": SPARSE, "ornate": ORNATE, "gated-share": GATED_SHARE}


def small_job(model=DENSE, *, precision="fp32", seq_len=16, batch=8, **layout):
    chips = prod(layout.get(axis, 1) for axis in ("dp", "tp", "cp", "pp"))
    return Job.parse(
        {
            "model": model,
            "cluster": {"hardware": "h100", "chips": chips},
            "workload": {"seq_len": seq_len, "global_batch": batch, "precision": precision},
            "layout": layout,
            "stack": {"framework": "fsdp"},
        }
    )


def case(text):
    """A job from words such as "sparse dp=2 ep=2"."""
    model, *pairs = text.split()
    options = dict(pair.split("=") for pair in pairs)
    values = {key: int(value) if value.isdigit() else value for key, value in options.items()}
    return small_job(MODELS[model], **values)
