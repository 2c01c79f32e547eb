"""Parameters and saved activations of one layer on one chip."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.arrays import Column, any_job, plus, times
from meshplan.cost.dimensions import PartShape
from meshplan.cost.layer import part_counts
from meshplan.cost.lora import adapter_params, dequantised_bytes, head_adapter_params
from meshplan.cost.loss import loss_bytes
from meshplan.cost.offload import LAYERS_IN_TRANSIT, offloaded_share
from meshplan.cost.recompute import recomputed_shares
from meshplan.cost.saved_activations import backward_workspace, deferred_bytes, saved_bytes
from meshplan.cost.stages import Stage
from meshplan.cost.table import Constants, Jobs


@dataclass(frozen=True)
class Params:
    """Parameters on one chip, by the ways in which they are stored and shared."""

    layers: Column = 0.0
    experts: Column = 0.0  # routed ones
    ends: Column = 0.0  # the embedding, the head and what goes with them
    adapters: Column = 0.0

    @property
    def counts(self) -> tuple[Column, Column, Column, Column]:
        return self.layers, self.experts, self.ends, self.adapters

    def __add__(self, other: "Params") -> "Params":
        return Params(*map(plus, self.counts, other.counts))

    def __mul__(self, factor: Column) -> "Params":
        return Params(*(times(count, factor) for count in self.counts))


@dataclass(frozen=True)
class Layer:
    params: Params
    saved_bytes: Column  # on the chip, for each microbatch in flight


@dataclass(frozen=True)
class Footprint:
    """The sizes on one chip from which its memory is added up."""

    leading: Layer  # a dense layer before the first with experts
    body: Layer  # the average of the rest
    inputs: Params  # before the first layer
    outputs: Params  # after the last
    embedding: Params  # the vocabulary × hidden matrix alone, of which `inputs` and `outputs` each have one
    offloaded_bytes: Column  # what a layer saves on the host
    working_bytes: Column  # the extra that a layer needs while it is in its backward pass
    deferred_bytes: Column  # gradients of a layer's matmul outputs, kept while its weight gradients wait
    loss_bytes: Column
    logit_bytes: Column
    boundary_bytes: Column  # a layer's input, that is, the chip's share of the residual stream

    def params_of(self, jobs: Jobs, stage: Stage) -> Params:
        tied = stage.has_embedding & stage.has_head & jobs.model.tied
        layers: Params = (
            self.body.params * (stage.layers - stage.leading) + self.leading.params * stage.leading
        )
        ends: Params = (
            self.inputs * stage.has_embedding + self.outputs * stage.has_head + self.embedding * (-1.0 * tied)
        )
        return layers + ends


def _params(jobs: Jobs, part: PartShape) -> Params:
    """Norms and routers are replicated, and so are key and value heads when tp exceeds their number."""
    model, layout = jobs.model, jobs.layout
    params = part.split_params / layout.tp + part.whole_params
    if part is model.mixer:
        mixing = model.mixing
        head = model.hidden * (mixing.qk_dim + mixing.v_dim) * mixing.softmax_share
        params = params + head * np.maximum(1 - mixing.kv_heads / layout.tp, 0)
    experts = times(part.routed_params, 1 / (layout.ep * layout.etp))
    return Params(
        params, experts, adapters=adapter_params(jobs, part) if any_job(jobs.recipe.lora_rank) else 0.0
    )


def layer_params(jobs: Jobs) -> tuple[Params, Params]:
    """The parameters on one chip of a leading dense layer, and of the average other layer."""
    parts = [_params(jobs, part) for part in jobs.model.parts]
    leading, body = (
        sum((each * count for each, count in zip(parts, part_counts(jobs, 1.0, lead), strict=True)), Params())
        for lead in (1.0, 0.0)
    )
    return leading, body


def footprint_of(jobs: Jobs, k: Constants) -> Footprint:
    model, recomputed, offloaded = jobs.model, recomputed_shares(jobs), offloaded_share(jobs)
    boundary = jobs.residual_tokens * model.hidden * jobs.machine.element_bytes
    saved = [
        saved_bytes(jobs, k, part, recomputed) if any_job(part.per_layer) else (0.0, 0.0)
        for part in model.parts
    ]

    def layer_bytes(lead: float) -> tuple[Column, Column]:
        counted = list(zip(part_counts(jobs, 1.0, lead), saved, strict=True))
        without_recompute, kept = (sum(times(count, each[at]) for count, each in counted) for at in (0, 1))
        return without_recompute, np.maximum(kept + recomputed.layers * boundary, boundary)

    (without_recompute, kept), (leading, body) = layer_bytes(0.0), layer_params(jobs)
    on_chip = 1 - offloaded
    working = (
        without_recompute
        - kept
        + backward_workspace(jobs, k, without_recompute)
        + LAYERS_IN_TRANSIT * offloaded * kept
    )
    embedding = model.vocab * model.hidden / jobs.layout.tp
    loss, logits = loss_bytes(jobs, k)
    normed = np.where(jobs.runtime.keeps_gathered_input, jobs.residual_bytes, boundary)
    lora = any_job(jobs.recipe.lora_rank)
    return Footprint(
        leading=Layer(leading, (layer_bytes(1.0)[1] if any_job(model.leading_dense) else kept) * on_chip),
        body=Layer(body, kept * on_chip),
        inputs=Params(ends=embedding + model.input_params),
        outputs=Params(
            ends=embedding + model.output_params, adapters=head_adapter_params(jobs) if lora else 0.0
        ),
        embedding=Params(ends=embedding),
        offloaded_bytes=times(kept, offloaded),
        working_bytes=working + dequantised_bytes(jobs) if lora else working,
        deferred_bytes=sum(times(deferred_bytes(jobs, k, part), part.per_layer) for part in model.parts),
        loss_bytes=loss + boundary + normed,
        logit_bytes=logits,
        boundary_bytes=boundary,
    )
