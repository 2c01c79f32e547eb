"""One chip of a pipeline stage: the sizes that every count of memory buffers starts from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.bubble import chunks_in_flight, round_size
from meshplan.cost.footprint import Footprint, Params
from meshplan.cost.sharding import State, regathers
from meshplan.cost.stages import Stage, head_chunk_layers
from meshplan.cost.table import Constants, Jobs
from meshplan.spec.columns import INTERLEAVED, ZBV

# The share of a layer's weight gradients (its last matmul's) that exist before its activations are freed.
FIRST_GRADIENTS = 0.27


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
        """Bytes of one field of `Storage`, such as "gradients", over all the chip's parameters."""
        return self.state.total(what, self.params)

    def layer(self, what: str) -> Column:
        """The same over one average layer."""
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
        # ep_overlap runs a forward pass beside a backward pass, so one more chunk is in flight.
        return np.minimum(
            chunks + (self.jobs.recipe.ep_overlap & (layout.schedule < ZBV) & (layout.pp > 1)),
            layout.vpp * self.jobs.microbatches,
        )

    @cached_property
    def layers_in_flight(self) -> Column:
        """The same, counted in layers. Chunks can be uneven, and a rank's first is in flight the longest."""
        layout, stage, microbatches, chunks = (
            self.jobs.layout,
            self.stage,
            self.jobs.microbatches,
            self.chunks,
        )
        # With ep_overlap, one layer of the next microbatch is in flight too.
        overlapped_layer = self.jobs.recipe.ep_overlap & (layout.pp == 1) & (microbatches > 1)
        if not any_job(layout.pp > 1):
            return stage.layers + overlapped_layer
        other_chunk_layers = (stage.layers - stage.first_chunk) / np.maximum(layout.vpp - 1, 1)
        group = np.ceil(round_size(layout.pp, microbatches))
        first_is_larger = (stage.first_chunk > other_chunk_layers) & np.logical_not(stage.has_head)
        first_chunks = np.where(
            first_is_larger, np.minimum(np.minimum(2 * group, chunks - 1), microbatches), group
        )
        first_chunks = np.where(
            layout.schedule >= ZBV, np.maximum(chunks - stage.rank - 1, chunks / 2), first_chunks
        )
        interleaved = first_chunks * stage.first_chunk + (chunks - first_chunks) * other_chunk_layers
        # The head's chunk goes backward straight after its forward pass, so only one of it is in flight.
        if any_job(ends := stage.has_head & (layout.schedule == INTERLEAVED) & (layout.vpp > 2)):
            head_chunk = head_chunk_layers(self.jobs)
            middle = (stage.layers - stage.first_chunk - head_chunk) / np.maximum(layout.vpp - 2, 1)
            at_head = first_chunks * stage.first_chunk + (chunks - first_chunks - 1) * middle + head_chunk
            interleaved = np.where(ends, at_head, interleaved)
        return (
            np.where(layout.vpp > 1, interleaved, np.where(layout.pp > 1, chunks, 1) * stage.layers)
            + overlapped_layer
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
