"""What to change when a search finds nothing."""

from collections.abc import Iterator
from contextlib import suppress
from math import ceil

from meshplan.catalog.hardware import chip_of, hardware_named, hardware_names, usual_flops
from meshplan.errors import InputError
from meshplan.formatting import GIB
from meshplan.search.choices import Choices
from meshplan.search.nearby import nearby_change
from meshplan.search.request import Alternative, Plan, PlanRequest
from meshplan.search.space import Space
from meshplan.search.trees import trainers_for
from meshplan.search.winner import fastest
from meshplan.spec.cluster import MAX_CHIPS
from meshplan.spec.job import Job, Layout, Stack
from meshplan.spec.profile import Profile
from meshplan.spec.recipe import SWITCHES, Lora

_LORA_RANK = 16
_SHORTEST = 512  # tokens
Change = tuple[str, PlanRequest]


def pins_of(request: PlanRequest) -> dict[str, object]:
    return {
        key: getattr(request.layout, key)
        for key in Layout.model_fields
        if key in request.layout.model_fields_set
    }


def _unpinned(request: PlanRequest) -> Iterator[list[Change]]:
    pins, recipe = pins_of(request), request.recipe.stated()
    for key in pins:
        rest = Layout.parse({other: value for other, value in pins.items() if other != key})
        yield [(f"Leave {key} unpinned.", request.model_copy(update={"layout": rest}))]
    for key in filter(recipe.__contains__, SWITCHES):
        yield [(f"Leave {key} unpinned.", request.changed("recipe", **{key: None}))]


def _smaller_numerics(request: PlanRequest) -> Iterator[list[Change]]:
    """Ways to save memory that change the trained weights, the mildest first."""
    recipe = request.recipe
    any_trainer = request.model_copy(update={"trainers": ()})

    def smaller_moments(text: str, **keys: str) -> list[Change]:
        return [
            (text.format(bits=bits, name=name), request.changed("recipe", **keys, optimizer_state=name))
            for bits, name in ((16, "bf16"), (8, "8bit"))
        ]

    if not recipe.lora:
        if recipe.optimizer_state is None:
            yield smaller_moments("Keep the optimizer's moments in {bits} bits (optimizer_state {name}).")
        if recipe.master_weights is None:
            text = (
                "Train in 16 bits, with {bits}-bit moments "
                "(master_weights none, gradients bf16, optimizer_state {name})."
            )
            yield smaller_moments(text, master_weights="none", gradients="bf16")
        adapters = Lora(rank=_LORA_RANK)
        yield [
            (f"Train only LoRA adapters (lora {_LORA_RANK}).", any_trainer.changed("recipe", lora=adapters))
        ]
    if not recipe.lora or recipe.lora.base != "4bit":
        quantised = (recipe.lora or Lora(rank=_LORA_RANK)).model_copy(update={"base": "4bit"})
        text = f"Train LoRA adapters on a 4-bit base (lora {quantised.rank}, lora_base 4bit)."
        yield [(text, (request if recipe.lora else any_trainer).changed("recipe", lora=quantised))]


def _other_setting(request: PlanRequest, fullness: float) -> Iterator[list[Change]]:
    """Ways to change the job itself: shorter sequences, a chip with more memory, or more chips."""
    chips, chip, workload = request.cluster.chips, chip_of(request.cluster), request.workload
    lengths = [
        workload.seq_len >> halvings for halvings in range(1, 5) if workload.seq_len >> halvings >= _SHORTEST
    ]
    yield [
        (
            f"Shorten sequences to {length:,} tokens.",
            request.changed(
                "workload",
                seq_len=length,
                document_len=workload.document_len and min(workload.document_len, length),
            ),
        )
        for length in lengths
    ]
    roomier = [
        each
        for each in map(hardware_named, hardware_names())
        if each.vendor == chip.vendor
        and each.hbm_bytes > fullness * chip.hbm_bytes
        and not request.cluster.hbm_gib
    ]
    yield [
        (
            f"Use {other.name}, which has {other.hbm_bytes / GIB:.0f} GiB.",
            request.changed("cluster", hardware=other.name),
        )
        for other in sorted(roomier, key=lambda each: (each.hbm_bytes, -usual_flops(each)))[:3]
    ]
    first = max(1, ceil(fullness).bit_length() - 1)
    counts = [chips << doubling for doubling in range(first, first + 3) if chips << doubling <= MAX_CHIPS]
    yield [(f"Use {more:,} chips.", request.changed("cluster", chips=more)) for more in counts]


def remedies(request: PlanRequest, profile: Profile | None, fullness: float) -> Iterator[Alternative]:
    """The smallest sacrifices first, each tried and found to work. `fullness` is that of the nearest miss.

    Each kind of sacrifice has a list of ever larger steps, of which the first that works is given.
    """
    for steps in (*_unpinned(request), *_smaller_numerics(request), *_other_setting(request, fullness)):
        for change, changed in steps:
            with suppress(InputError):
                if plan := fastest(changed, profile):
                    yield Alternative(change, plan.job, plan.estimate)
                    break


def no_layout(request: PlanRequest, spaces: list[Space], nearby: list[Plan]) -> InputError:
    """Why a request has no legal layout at all, whatever the memory."""
    pins, chips, batch = pins_of(request), request.cluster.chips, request.workload.global_batch
    if nearby and not pins:
        ways = " ".join(f"{nearby_change(request, plan)} would work." for plan in nearby)
        return InputError(
            f"No layout spreads a batch of {batch:,} sequences over {chips:,} chips. {ways}",
            field="workload.global_batch",
        )
    if any(space.unmet for space in spaces):
        # If none of a trainer's rules is to blame, then the batch did not divide over the chips.
        needs = {
            space.trainer.title: f"a way to divide the batch of {batch:,} over {chips:,} chips"
            for space in spaces
        }
        needs |= {space.trainer.title: space.unmet[-1] for space in spaces if space.unmet}
        reasons = " ".join(f"{title} needs {need}." for title, need in needs.items())
        return InputError(f"No layout is legal. {reasons} Change that, or the trainer or the chip count.")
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
    return InputError(
        f"No layout spreads a batch of {batch:,} sequences over {chips:,} chips: "
        "dp must divide the batch, and "
        f"tp × cp × pp the rest. Use a batch that is a multiple of {chips:,}, "
        "or a chip count with small factors."
    )
