"""Jobs as a table of columns: the one input of the cost model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshplan.cost.arrays import Column
from meshplan.cost.dimensions import Dimensions
from meshplan.cost.machine import Machine
from meshplan.spec.columns import Layouts, Recipes
from meshplan.spec.runtime import Runtime

Constants = Mapping[str, Column]  # those of catalog/data/constants.json, by name; called `k` throughout


@dataclass(frozen=True)
class Jobs:
    """Each field holds numbers, or arrays with a value for each job, and all of them broadcast together."""

    model: Dimensions
    machine: Machine
    runtime: Runtime
    recipe: Recipes
    seq_len: Column
    global_batch: Column
    layout: Layouts

    @cached_property
    def tokens(self) -> Column:
        """Tokens of a microbatch that a chip's attention and split matmuls work on."""
        return self.layout.micro_batch * self.seq_len / self.layout.cp

    @cached_property
    def residual_tokens(self) -> Column:
        """Tokens of a microbatch whose residual stream a chip holds."""
        return self.tokens / np.where(self.layout.sp, self.layout.tp, 1)

    @cached_property
    def residual_bytes(self) -> Column:
        """A microbatch's residual stream, gathered over tensor-parallel ranks."""
        return self.tokens * self.model.hidden * self.machine.element_bytes

    @cached_property
    def microbatches(self) -> Column:
        return self.global_batch / (self.layout.dp * self.layout.micro_batch)

    @cached_property
    def trains_weights(self) -> Column:
        """False where only adapters are trained."""
        return self.recipe.lora_rank == 0
