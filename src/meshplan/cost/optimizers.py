"""The optimizers: what each keeps for a parameter, and what its update costs."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column
from meshplan.cost.collectives import Span, all_gather_route, all_to_all_route
from meshplan.cost.dimensions import PartShape
from meshplan.cost.operations import Collective, Gemm, Operation, Passes
from meshplan.cost.table import Constants, Jobs

# Moments kept for each weight. Adafactor's row and column sums are too small to count.
_MOMENT_COUNTS = {"adamw": 2.0, "muon": 1.0, "lion": 1.0, "adafactor": 0.0, "sgd": 0.0}
_MOMENT_BYTES = {"fp32": 4.0, "bf16": 2.0, "8bit": 1.0 + 4 / 256}  # 8 bits have an fp32 scale for each block
_NEWTON_SCHULZ_STEPS = 5  # Jordan et al. 2024, "Muon: an optimizer for hidden layers in neural networks"


def moment_bytes(jobs: Jobs, *, in_layers: bool) -> Column:
    """Muon is for the layers' matrices, and leaves the embedding and the head to AdamW."""
    counts = (
        _MOMENT_COUNTS | {"sgd": 1.0 * jobs.runtime.sgd_has_momentum} | ({} if in_layers else {"muon": 2.0})
    )
    return jobs.recipe.pick("optimizer", counts) * jobs.recipe.pick("optimizer_state", _MOMENT_BYTES)


def has_master(jobs: Jobs) -> Column:
    """Whether there is an fp32 copy of weights that are used in fewer bits."""
    return jobs.recipe.has("master_weights", "fp32") & (jobs.machine.element_bytes < 4)


def master_bytes(jobs: Jobs) -> Column:
    """What the optimizer keeps for each weight besides its moments."""
    recipe, runtime = jobs.recipe, jobs.runtime
    remainder_only = (
        runtime.stores_master_remainders & ~recipe.has("optimizer_state", "fp32") & ~recipe.fp8_weights
    )
    own_copy = np.logical_not(runtime.weights_are_master) * np.where(remainder_only, 2.0, 4.0)
    return has_master(jobs) * (own_copy + runtime.master_gradient_bytes)


def update_workspace_bytes(jobs: Jobs) -> Column:
    """Temporary bytes for each weight that is updated, such as an fp32 copy of its 16-bit gradient."""
    recipe, runtime = jobs.recipe, jobs.runtime
    widens = has_master(jobs) & recipe.has("gradients", "bf16") & recipe.has("optimizer_state", "fp32")
    widens = widens & (runtime.master_gradient_bytes == 0) & np.logical_not(runtime.weights_are_master)
    all_at_once = runtime.updates_all_at_once & recipe.has("optimizer", "adamw")
    return 4.0 * widens + all_at_once * recipe.pick("optimizer_state", {"fp32": 4.0, "bf16": 2.0})


def muon_matmuls(jobs: Jobs, part: PartShape, share: Column, routed_share: Column) -> Iterator[Operation]:
    """Orthogonalising updates. A chip does `share` of a part's matrices, and `routed_share` of an expert's.

    A Newton-Schulz step on X forms A = X Xᵀ, then A², then a mix of those two times X.
    """
    for weight in part.weights:
        short = np.minimum(weight.outputs, weight.inputs)
        long = np.maximum(weight.outputs, weight.inputs)
        matrices = weight.count * np.where(weight.routed, routed_share * jobs.model.experts, share)
        runs = Passes(
            weight=_NEWTON_SCHULZ_STEPS
            * matrices
            * (jobs.recipe.has("optimizer", "muon") & jobs.trains_weights)
        )
        yield from (
            Gemm(runs, short, short, long),
            Gemm(runs, short, short, short),
            Gemm(runs, short, long, short),
        )


def muon_collectives(
    jobs: Jobs, k: Constants, shards: Span, params: Column, wire_bytes: Column
) -> Iterator[Operation]:
    """Muon needs whole matrices, which sharded gradients are not."""
    machine = jobs.machine
    muon = jobs.recipe.has("optimizer", "muon") & (jobs.layout.zero > 0) & (wire_bytes > 0)
    # If weights are sharded, one all-to-all makes the matrices whole and another returns the slices.
    # Otherwise each rank owns whole layers, and all-gathers their gradients.
    sliced = jobs.runtime.weights_are_master | (jobs.layout.zero > 1)
    own = params / shards.size * machine.element_bytes
    yield Collective(
        Passes(weight=2.0 * (muon & sliced)), "dp", "all_to_all", own, all_to_all_route(machine, k, shards)
    )
    yield Collective(
        Passes(weight=muon & ~sliced),
        "dp",
        "all_gather",
        params * wire_bytes,
        all_gather_route(machine, k, shards),
    )
