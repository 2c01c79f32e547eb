"""The activations that a pipeline rank holds at once."""

import numpy as np

from meshplan.cost.bubble import chunks_in_flight
from meshplan.cost.footprint import Footprint
from meshplan.cost.stages import Stage
from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column
from meshplan.spec.columns import ZBV


def _layers_in_flight(jobs: Jobs, stage: Stage, chunks: Column) -> Column:
    """A rank's first chunk waits longest for its backward pass, which matters where chunks are uneven."""
    layout, count = jobs.layout, jobs.microbatches
    others = (stage.layers - stage.first_chunk) / np.maximum(layout.vpp - 1, 1)
    group = np.ceil(count / np.maximum(np.floor(count / layout.pp), 1))
    laps_ahead = (stage.first_chunk > others) & np.logical_not(stage.predicts)
    firsts = np.where(laps_ahead, np.minimum(np.minimum(2 * group, chunks - 1), count), group)
    firsts = np.where(layout.schedule >= ZBV, np.maximum(chunks - stage.rank - 1, chunks / 2), firsts)
    firsts = np.where(layout.vpp > 1, firsts, chunks)
    return firsts * stage.first_chunk + (chunks - firsts) * others


def in_flight(jobs: Jobs, held: Footprint, stage: Stage) -> tuple[Column, Column]:
    """The most chunk-microbatches, and the bytes that they have saved."""
    layout = jobs.layout
    chunks: Column = 1
    layers, leading = stage.layers, stage.leading
    if np.any(layout.pp > 1):
        chunks = chunks_in_flight(layout.schedule, layout.pp, layout.vpp, jobs.microbatches, stage.rank)
        layers, leading = _layers_in_flight(jobs, stage, chunks), chunks * (stage.leading / layout.vpp)
    saved = layers * held.body.saved_bytes
    if np.any(leading):
        saved = saved + leading * (held.leading.saved_bytes - held.body.saved_bytes)
    return chunks, saved
