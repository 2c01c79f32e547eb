"""The Python that rehearsal_script.py needs."""

PYTHON = "3.11"
# torchtitan imports triton without declaring it, and cannot load a tokenizer with tokenizers 1.0.
REQUIREMENTS = (
    "torch>=2.14,<2.15",  # 2.13 cannot compile a recomputed layer under tp or ep
    "torchtitan==0.3.0",
    "torchao==0.18.0",
    "triton",
    "tokenizers<1",
    "fla-core==0.5.2",
)
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
