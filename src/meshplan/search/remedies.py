"""What to change when a search finds nothing."""

from collections.abc import Callable, Iterator
from math import ceil

from meshplan.catalog.hardware import chip_of, hardware_named, hardware_names
from meshplan.errors import InputError
from meshplan.formatting import GIB
from meshplan.search.choices import Choices
from meshplan.search.request import PlanRequest
from meshplan.search.space import Space, trainers_for
from meshplan.spec.cluster import MAX_CHIPS
from meshplan.spec.job import Job, Layout, Stack

Fits = Callable[[PlanRequest], bool]


def _changed(request: PlanRequest, part: str, **values: object) -> PlanRequest:
    return request.model_copy(update={part: getattr(request, part).model_copy(update=values)})


def pins_of(request: PlanRequest) -> dict[str, object]:
    return {
        key: getattr(request.layout, key)
        for key in Layout.model_fields
        if key in request.layout.model_fields_set
    }


def remedies(request: PlanRequest, fits: Fits, fullness: float) -> Iterator[str]:
    """Changes that have each been tried and found to work. `fullness` is that of the nearest miss."""
    pins, chips, chip = pins_of(request), request.cluster.chips, chip_of(request.cluster)
    for key in pins:
        rest = Layout.parse({other: value for other, value in pins.items() if other != key})
        if fits(request.model_copy(update={"layout": rest})):
            yield f"Leave {key} unpinned."
    first = max(1, ceil(fullness).bit_length() - 1)
    for more in (chips << doubling for doubling in range(first, first + 3)):
        if more <= MAX_CHIPS and fits(_changed(request, "cluster", chips=more)):
            yield f"Use {more:,} chips."
            break
    for shorter in (request.workload.seq_len // 2, request.workload.seq_len // 4):
        if fullness < 3 and shorter >= 512 and fits(_changed(request, "workload", seq_len=shorter)):
            yield f"Shorten sequences to {shorter:,} tokens."
            break
    roomier = [
        each
        for each in map(hardware_named, hardware_names())
        if each.vendor == chip.vendor and each.hbm_bytes > fullness * chip.hbm_bytes
    ]
    if roomier and not request.cluster.hbm_gib:
        other = min(roomier, key=lambda each: each.hbm_bytes)
        if fits(_changed(request, "cluster", hardware=other.name)):
            yield f"Use {other.name}, which has {other.hbm_bytes / GIB:.0f} GiB."


def no_layout(request: PlanRequest, spaces: list[Space]) -> InputError:
    """Why a request has no legal layout at all, whatever the memory."""
    pins = pins_of(request)
    if rule := next((f"{space.trainer.title} needs {space.unmet}." for space in spaces if space.unmet), None):
        return InputError(f"No layout is legal. {rule} Change a pinned value, the trainer or the chip count.")
    if pins:
        # The least demanding layout with these pins shows which of them is at fault.
        probe = {"model": request.model, "cluster": request.cluster, "workload": request.workload}
        if "schedule" in pins or "vpp" in pins:
            deep = [pp for pp in Choices(request, trainers_for(request)[0][0]).pipelines() if pp > 1]
            pins = {"pp": deep[0] if deep else 1} | pins
        try:
            Job.parse(probe | {"layout": pins, "stack": Stack()})
        except InputError as error:
            return error
        shown = ", ".join(f"{key} {value}" for key, value in pins_of(request).items())
        fix = "Unpin one of them" if len(pins_of(request)) > 1 else "Unpin it"
        return InputError(f"No layout is legal with {shown}. {fix}, or change the chip count.")
    chips, batch = request.cluster.chips, request.workload.global_batch
    return InputError(
        f"No layout spreads a batch of {batch:,} sequences over {chips:,} chips: "
        "dp must divide the batch, and "
        f"tp × cp × pp the rest. Use a batch that is a multiple of {chips:,}, "
        "or a chip count with small factors."
    )
