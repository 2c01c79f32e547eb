"""Each trainer's way of writing a job."""

from meshplan.handoff.dialect import Dialect
from meshplan.handoff.dialects import accelerate, deepspeed, maxtext, megatron, torchtitan

# In the order in which they are tried on a file: a Megatron command may also name DeepSpeed.
DIALECTS: dict[str, Dialect] = {
    module.DIALECT.trainer: module.DIALECT
    for module in (megatron, torchtitan, maxtext, deepspeed, accelerate)
}
