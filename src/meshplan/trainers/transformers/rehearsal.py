"""The Python that rehearsal_script.py needs."""

PYTHON = "3.11"
REQUIREMENTS = (
    *("torch==2.13.0", "transformers==5.27.1", "trl==1.20.0", "peft==0.22.0", "accelerate==1.16.0"),
    *("bitsandbytes==0.50.2", "liger-kernel==0.8.7", "torchao==0.18.0", "deepspeed==0.19.8"),
)
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
}
