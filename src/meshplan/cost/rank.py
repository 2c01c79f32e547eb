"""One chip of a pipeline stage, as the buffers of each technique see it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.bubble import chunks_in_flight, round_size
from meshplan.cost.footprint import Footprint, Params
from meshplan.cost.sharding import State, regathers
from meshplan.cost.stages import Stage
from meshplan.cost.table import Constants, Jobs
from meshplan.spec.columns import ZBV

FIRST_GRADIENTS = 0.27  # of a layer's weights: its last matmul's, which exist while its activations still do


@dataclass(frozen=True)
class Rank:
    jobs: Jobs
    k: Constants
    footprint: Footprint
    state: State
    stage: Stage

    @cached_property
    def params(self) -> Params:
        return self.footprint.params_of(self.jobs, self.stage)

    def whole(self, what: str) -> Column:
        """A field of `Storage`, over all that the chip holds."""
        return self.state.total(what, self.params)

    def layer(self, what: str) -> Column:
        return self.state.total(what, self.footprint.body.params)

    def embedding(self, what: str) -> Column:
        """The same over the embedding matrix, which is also the size of the output head."""
        return self.state.total(what, self.footprint.embedding)

    @cached_property
    def chunks(self) -> Column:
        """The most forward passes of a chunk whose activations it holds at once."""
        layout = self.jobs.layout
        if not any_job(layout.pp > 1):
            return 1
        chunks = chunks_in_flight(
            layout.schedule, layout.pp, layout.vpp, self.jobs.microbatches, self.stage.rank
        )
        # Running a forward pass beside a backward pass takes one more.
        return np.minimum(
            chunks + (self.jobs.recipe.ep_overlap & (layout.schedule < ZBV) & (layout.pp > 1)),
            layout.vpp * self.jobs.microbatches,
        )

    @cached_property
    def layers_in_flight(self) -> Column:
        """The same, counted in layers. Chunks can be uneven, and a rank's first is in flight the longest."""
        layout, stage, count, chunks = self.jobs.layout, self.stage, self.jobs.microbatches, self.chunks
        # With ep_overlap, one layer of the next microbatch is in flight too.
        paired = self.jobs.recipe.ep_overlap & (layout.pp == 1) & (count > 1)
        if not any_job(layout.pp > 1):
            return stage.layers + paired
        others = (stage.layers - stage.first_chunk) / np.maximum(layout.vpp - 1, 1)
        group = np.ceil(round_size(layout.pp, count))
        first_is_larger = (stage.first_chunk > others) & np.logical_not(stage.has_head)
        firsts = np.where(first_is_larger, np.minimum(np.minimum(2 * group, chunks - 1), count), group)
        firsts = np.where(layout.schedule >= ZBV, np.maximum(chunks - stage.rank - 1, chunks / 2), firsts)
        interleaved = firsts * stage.first_chunk + (chunks - firsts) * others
        return (
            np.where(layout.vpp > 1, interleaved, np.where(layout.pp > 1, chunks, 1) * stage.layers) + paired
        )

    @cached_property
    def saved(self) -> Column:
        """Bytes of activations that those layers have saved on the chip."""
        footprint = self.footprint
        saved = self.layers_in_flight * self.footprint.body.saved_bytes
        if not any_job(self.stage.leading):
            return saved
        leading = self.chunks * (self.stage.leading / self.jobs.layout.vpp)
        return saved + leading * (footprint.leading.saved_bytes - footprint.body.saved_bytes)

    @cached_property
    def layer_workspace(self) -> Column:
        """The peak of a layer's backward pass: at its start, at its end, or as the next is gathered."""
        footprint = self.footprint
        fresh = self.layer("fresh") * np.logical_not(self.jobs.runtime.fuses_accumulation)
        late = np.maximum(
            fresh - footprint.body.saved_bytes,
            self.layer("gathered") * (regathers(self.jobs) & self.jobs.runtime.fsdp2),
        )
        return (self.stage.layers > 0) * np.maximum(footprint.working_bytes + FIRST_GRADIENTS * fresh, late)
