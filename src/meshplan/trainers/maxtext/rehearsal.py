"""The Python in which rehearsal_script.py compiles an export. libtpu runs on x86-64 Linux only."""

from meshplan.trainers.maxtext.rehearsal_script import OFFLINE

PYTHON = "3.12"
# Not maxtext[tpu], whose newest tokamax its model code cannot import.
REQUIREMENTS = (
    *("maxtext==0.2.5", "jax==0.11.1", "jaxlib==0.11.1", "libtpu==0.0.46", "flax==0.12.9", "optax==0.2.8"),
    *("tokamax==0.0.14", "qwix==0.1.8", "orbax-checkpoint==0.12.4", "typeguard==2.13.3", "pathwaysutils"),
    *("aqtp", "drjax", "grain", "transformers", "datasets", "sympy", "omegaconf", "pydantic", "jinja2"),
    *("psutil", "etils[epath]", "pillow", "tensorboardx", "sentencepiece", "tiktoken", "ml-collections"),
    "jsonlines",
)
ENVIRONMENT = OFFLINE
