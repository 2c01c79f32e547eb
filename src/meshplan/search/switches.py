"""The values that a search tries for each switch of the recipe."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.search.choices import Choices
from meshplan.spec.columns import RECOMPUTES, coded
from meshplan.spec.precision import NUMBER_FORMATS
from meshplan.spec.recipe import Recipe
from meshplan.spec.validity import implied_recompute, modules_of
from meshplan.trainers.presets import never_on

# By the step of the search at which each is chosen.
DENSE_SWITCHES = ("cp_exchange", "loss")
EXPERT_SWITCHES = ("dispatcher",)
STATE_SWITCHES = ("offload", "reduce_each_microbatch")
LAYER_SWITCHES = ("cuda_graphs", "ep_overlap")
# These need no search: the first value is never worse, so a later one is taken only if a rule refuses it.
FALLBACK_SWITCHES = ("fused_kernels", "expert_kernels", "loss_parallel", "fp8_weights")
SEARCHED = (*DENSE_SWITCHES, *EXPERT_SWITCHES, *STATE_SWITCHES, *LAYER_SWITCHES, *FALLBACK_SWITCHES)
VARIANT_KEYS = ("recompute", "recompute_modules", "recompute_share", *LAYER_SWITCHES)


@dataclass(frozen=True)
class Switches:
    choices: Choices
    usual: Recipe  # resolved, with the request's pins, as under selective recomputation

    def values(self, key: str) -> list[Any]:
        request, usual = self.choices.request, getattr(self.usual, key)
        applies = usual is not None and (
            key != "fp8_weights" or NUMBER_FORMATS[request.workload.precision].quantised
        )
        if getattr(request.recipe, key) is not None or not applies:
            return [usual]
        lacking = never_on(chip_of(request.cluster)).get(key, ())
        offered = [each for each in self.choices.trainer.switches.get(key, ()) if each not in lacking]
        if key == "offload" and not self.choices.offloads_state:
            offered = [each for each in offered if set(each) <= {"activations"}]
        if key == "offload" and self.usual.sharded_by and self.choices.shards_only_to_offload():
            offered = [each for each in offered if "optimizer" in each]
        return offered or [usual]

    def _recomputations(self) -> Iterator[tuple[str, Any, float]]:
        """Each kind of recomputation to try, with its modules and its share of a stage's layers.

        A share of 0 means all the layers, unless the user pinned recompute_layers.
        """
        request, listed = self.choices.request, self.choices.trainer.switches
        implied, present = implied_recompute(request.recipe), modules_of(request.model)
        for kind in self.choices.of("recompute", [implied] if implied else self.choices.trainer.recomputes):
            if kind == "selective" and not implied:
                lists = (
                    tuple(name for name in present if name in each)
                    for each in listed.get("recompute_modules", ())
                )
                choices = dict.fromkeys(filter(None, lists)) or [self.usual.recompute_modules]
                yield from ((kind, modules, 0.0) for modules in choices)
                continue
            yield kind, request.recipe.recompute_modules, 0.0
            if kind == "full" and not (implied or self.choices.pinned("recompute")):
                yield from ((kind, None, share) for share in listed.get("recompute_layers", ()))

    def variants(self, values: dict[str, list[Any]]) -> list[dict[str, Any]]:
        """The ways to trade a layer's time against its memory. `values` has each switch's coded values."""
        return [
            dict(
                zip(
                    VARIANT_KEYS,
                    (RECOMPUTES.index(kind), coded("recompute_modules", modules), share, *rest),
                    strict=True,
                )
            )
            for (kind, modules, share), *rest in product(
                self._recomputations(), *(values[key] for key in LAYER_SWITCHES)
            )
        ]
