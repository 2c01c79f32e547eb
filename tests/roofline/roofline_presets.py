"""The round figures in which the worked examples are stated; the catalogue's differ slightly."""

from meshplan.roofline.expression import Scope


def _model(hidden, ffn, layers, experts=1, active_experts=1, shared_experts=0):
    return dict(locals())


def _chip(peak_flops, link_bandwidth, network_bandwidth, hbm_bytes, domain, torus=False):
    return dict(locals())


LLAMA_70B = _model(8192, 28672, 80)
LLAMA_13B = _model(5120, 13824, 40) | {"heads": 40, "kv_heads": 40, "head_dim": 128, "vocab": 32000}
DEEPSEEK = _model(7168, 2048, 61, 257, 9, 1)
KIMI_K3 = _model(7168, 3072, 93, 898, 18, 2)
PUBLISHED = [
    ("llama-3-70b", 70.6e9, LLAMA_70B),
    ("llama-2-13b", 13.0e9, LLAMA_13B),
    ("gemma-7b", 8.54e9, _model(3072, 24576, 28)),
    ("deepseek-v3", 685e9, DEEPSEEK),
    ("glm-5.2", 753e9, _model(6144, 2048, 78, 257, 9, 1)),
    ("deepseek-v4-pro", 1.60e12, _model(7168, 3072, 61, 385, 7, 1)),
    ("qwen3.8-2.4t-a95b", 2.45e12, _model(8192, 2048, 92, 513, 11, 1)),
    ("inkling", 952e9, _model(6144, 3072, 66, 258, 8, 2)),
    ("minimax-m3", 427e9, _model(6144, 3072, 60, 129, 5, 1)),
]

V5P = _chip(4.59e14, 1.8e11, 6.25e9, 96e9, 8960, torus=True)
V5E = _chip(1.97e14, 9e10, 3.125e9, 16e9, 256, torus=True)
H100 = _chip(9.9e14, 4.5e11, 5e10, 80e9, 8)
H800 = _chip(9.9e14, 2e11, 5e10, 80e9, 8)
B200 = _chip(2.25e15, 9e11, 5e10, 180e9, 8)
GB200 = _chip(2.5e15, 9e11, 5e10, 186e9, 72)
GB300 = _chip(2.5e15, 9e11, 1e11, 288e9, 72)

STATE = {"batch_tokens": 2e6, "dp": 512, "tp": 8, "dp_axes": 2, "tp_axes": 1, "pp": 4, "microbatches": 8}
STATE |= {"ep": 1, "mfu": 0.4, "sustained": False, "bytes_per_param": 10}


def at(*presets, **changes):
    """Llama 3 70B on TPU v5p in the examples' usual state, but for these changes."""
    values = LLAMA_70B | V5P | STATE
    for preset in (*presets, changes):
        values |= preset
    return Scope(values)
