"""Activation checkpointing: what is thrown away after the forward pass, and so runs a second time."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.arrays import Column
from meshplan.cost.dimensions import PartShape, Weight
from meshplan.cost.table import Jobs
from meshplan.spec.columns import FULL, SELECTIVE


@dataclass(frozen=True)
class Recomputed:
    """For each piece of a layer, the share of the layers that recompute it, from 0 to 1."""

    layers: Column  # the whole layer
    alternate: Column  # torchtitan's selective policy: every other matmul, and all between matmuls
    attention: Column
    norms: Column
    activation: Column
    expert_activation: Column
    mla_up: Column
    mlp: Column
    moe: Column

    def whole(self, jobs: Jobs, part: PartShape) -> Column:
        """The share of the layers that recompute all of this part."""
        return self.layers if part is jobs.model.mixer else self.mlp if part is jobs.model.dense else self.moe

    def matmul(self, jobs: Jobs, part: PartShape, weight: Weight) -> Column:
        """The share of the layers that recompute this weight's forward matmul."""
        model = jobs.model
        # The every-other-matmul policy acts on torch's plain `mm`, which quantised matmuls do not call.
        alternate = self.alternate * (weight.routed | np.logical_not(jobs.machine.quantised))
        if part is model.mixer:
            # Of q, k, v and the output projection, the policy recomputes k and the output projection.
            keys = model.mixing.kv_heads * model.mixing.qk_dim
            every_other = np.where(weight.row, 1.0, keys / np.maximum(part.projected, keys))
            expands = weight.column & (part.latent > 0)
            return np.where(expands, self.mla_up, self.layers) + alternate * every_other
        # Of gate, up and down, it recomputes up. It always recomputes grouped matmuls and the router's.
        every_other = np.where(weight.routed, 1.0, weight.column * np.where(model.gated, 0.5, 0.0))
        every_other = np.where(weight.column | weight.row, every_other, 1.0)
        is_last = jobs.runtime.stops_recompute_early & weight.row & np.logical_not(weight.routed)
        return self.whole(jobs, part) * np.logical_not(is_last) + alternate * every_other


def recomputed_shares(jobs: Jobs) -> Recomputed:
    recipe, layout = jobs.recipe, jobs.layout
    share = np.minimum(recipe.recompute_layers * layout.pp / jobs.model.layers, 1.0)
    layers = (layout.recompute == FULL) * np.where(recipe.recompute_layers > 0, share, 1.0)
    selective = layout.recompute == SELECTIVE
    alternate = 1.0 * (
        selective & jobs.runtime.recomputes_every_other_matmul & (recipe.recompute_modules == 0)
    )

    def listed(*modules: str) -> Column:
        return layers + (selective & recipe.has("recompute_modules", *modules))

    dense_activation = np.where(
        jobs.runtime.recomputes_dense_activation, listed("activation", "mlp"), listed("mlp")
    )
    return Recomputed(
        layers=layers,
        alternate=alternate,
        attention=listed("attention"),
        norms=listed("norms") + alternate,
        activation=dense_activation + alternate,
        expert_activation=listed("activation", "moe") + alternate,
        mla_up=listed("mla_up"),
        mlp=listed("mlp"),
        moe=listed("moe"),
    )
