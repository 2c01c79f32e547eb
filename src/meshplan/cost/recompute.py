"""What each kind of recomputation runs a second time, as each trainer means it."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.anatomy import Matmul, PartShape
from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column
from meshplan.spec.columns import FULL, SELECTIVE
from meshplan.trainers.behaviour import ALL_BUT_CHEAP, ALL_BUT_SCORES, EVERY_OTHER_MATMUL, MATMULS


@dataclass(frozen=True)
class Redone:
    """Shares of the forward pass."""

    jobs: Jobs
    full: Column
    alternate: Column
    cheap: Column
    attention: Column
    elementwise: Column
    tp: Column
    ep: Column

    def matmul(self, part: PartShape, matmul: Matmul) -> Column:
        model = self.jobs.model
        if part is model.mixer:
            # Of q, k, v and the output projection, every other one is k and the output.
            keys = model.mixing.kv_heads * model.mixing.qk_dim
            expansion = self.cheap * matmul.column * (part.latent > 0)
            return (
                self.full
                + expansion
                + self.alternate * np.where(matmul.row, 1.0, keys / np.maximum(part.projected, keys))
            )
        skipped = self.jobs.trainer.stops_recompute_early & matmul.row & np.logical_not(matmul.routed)
        # Of gate, up and down it is up. Grouped expert matmuls are never kept.
        alternate = np.where(matmul.routed, 1.0, matmul.column * np.where(model.gated, 0.5, 0.0))
        alternate = np.where(matmul.column | matmul.row, alternate, 1.0)  # and neither is the router's
        return self.full * np.where(skipped, 0.0, 1.0) + self.alternate * alternate


def redone(jobs: Jobs) -> Redone:
    style = jobs.trainer.selective
    full = (jobs.layout.recompute == FULL) * 1.0
    selective = (jobs.layout.recompute == SELECTIVE) * 1.0
    alternate = selective * (style == EVERY_OTHER_MATMUL)
    last_scatter = jobs.trainer.stops_recompute_early * jobs.model.dense.per_layer / 4
    return Redone(
        jobs,
        full,
        alternate,
        cheap=selective * (style == ALL_BUT_CHEAP),
        attention=full + selective * ((style == ALL_BUT_SCORES) | (style == MATMULS)),
        elementwise=full + selective * (style != ALL_BUT_SCORES),
        tp=full * (1 - last_scatter) + alternate / 2,
        ep=full,
    )
