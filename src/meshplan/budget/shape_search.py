"""The shape that does best on a cluster, at the speed that its fastest layout reaches."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from meshplan.budget.purchase import Purchase
from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Candidate, ClusterPlan
from meshplan.budget.shapes import Outline, inner_params, model_of, nearest, outlines
from meshplan.catalog.hardware import chip_of, usual_flops
from meshplan.cost.calendar import DAY_S, TrainingRun, goodput, training_run
from meshplan.errors import InputError, NoAnswerError
from meshplan.formatting import count
from meshplan.laws.hyperparameters import hyperparameters
from meshplan.laws.surface import Surface, inference_flops, tokens_at, training_flops
from meshplan.readers.hf_config import to_hf_config
from meshplan.search.describe import layout_text
from meshplan.search.rank import search
from meshplan.search.request import Plan, PlanRequest
from meshplan.search.winner import fastest
from meshplan.spec.job import Layout, Workload
from meshplan.spec.law import Law
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile

_FIRST_GUESS_MFU = 0.35  # only to choose the first size to try
_LADDER = (1, 0.7, 1.4, 0.5, 2, 0.25)  # sizes to try, over the law's best at the speed of the first trial
_STEPS_PAST_AN_END = 4
_TOKENS_TO_FILL_A_CHIP = 16_384
_SCREENING_LAYOUTS, _FINAL_LAYOUTS = 700_000, 4_000_000  # for each shape, and again for the winner


def choose_batch(low: float, high: float, chips: int, seq_len: int) -> int:
    """A batch in sequences that splits well over the chips.

    It is midway from `low` to `high` tokens, or higher in that range if chips would be short of work.
    """
    wanted = min(max(math.sqrt(low * high), chips * _TOKENS_TO_FILL_A_CHIP), high) / seq_len
    odd = chips // (chips & -chips)  # without its factors of two
    options: list[int] = [odd * 2**power for power in range(25) if odd * 2**power <= 2**24]
    options += [chips * multiple for multiple in (3, 5, 6, 12) if chips * multiple <= 2**24]
    inside = [batch for batch in options if low <= batch * seq_len <= high]
    return min(inside or options, key=lambda batch: abs(math.log(batch / wanted)))


def _narrowings(request: BudgetRequest, chips: int) -> list[Layout]:
    """Ever smaller searches, for when there are too many layouts. Each fixes one more key."""
    pins = [("micro_batch", 1), ("etp", 1), ("cp", math.gcd(chips, max(request.seq_len // 8192, 1)))]
    if request.moe:
        pins.append(("ep", math.gcd(chips, request.experts, 64)))
    return [Layout.parse(dict(pins[:number])) for number in range(len(pins) + 1)]


@dataclass(frozen=True)
class _Trial:
    size: int  # as the law counts parameters
    request: PlanRequest
    plan: Plan
    steps: int
    run: TrainingRun
    loss: float

    @property
    def flops(self) -> float:
        return float(training_flops(self.size, self.run.tokens))


class _ShapeSearch:
    """Tries a few shapes around the law's best size. A shape becomes a trial, or a miss if it cannot run."""

    def __init__(
        self, request: BudgetRequest, bought: Purchase, surface: Surface, profile: Profile | None
    ) -> None:
        self.request, self.cluster, self.surface, self.profile = request, bought.cluster, surface, profile
        self.useful_s = (bought.days or 0) * DAY_S * goodput(self.cluster.chips, request.reliability)
        self.trials: dict[Outline, _Trial] = {}
        self.misses: dict[Outline, PlanRequest] = {}
        self.flops = self._first_guess()
        self.pins = _narrowings(request, self.cluster.chips)

    def _first_guess(self) -> float:
        if self.request.target_loss:
            return self.surface.flops_for(self.request.target_loss)
        peak = usual_flops(chip_of(self.cluster))
        return self.request.flops or max(_FIRST_GUESS_MFU * peak * self.cluster.chips * self.useful_s, 1e12)

    def _fixed_tokens(self, size: int) -> float | None:
        """The tokens that this size trains on, where they do not depend on its speed."""
        if self.request.target_loss:
            return float(self.surface.tokens_for(size, self.request.target_loss))
        return float(tokens_at(self.request.flops, size)) if self.request.flops else None

    def reaches_target(self, outline: Outline) -> bool:
        return math.isfinite(self._fixed_tokens(outline.size) or 0)

    def _plan_request(self, model: Model, tokens: float) -> PlanRequest:
        request = self.request
        low, high = hyperparameters(inner_params(model), tokens).batch_tokens
        batch = request.batch or choose_batch(low, high, self.cluster.chips, request.seq_len)
        workload = Workload.parse(
            {"global_batch": batch} | request.model_dump(include={"seq_len", "precision", "document_len"})
        )
        return PlanRequest(
            model=model,
            cluster=self.cluster,
            workload=workload,
            trainers=request.trainers,
            recipe=request.recipe,
        )

    def _screen(self, asked: PlanRequest) -> Plan | None:
        """The fastest layout that a quick search finds."""
        while self.pins:
            narrowed = asked.model_copy(update={"layout": self.pins[0]})
            try:
                return fastest(narrowed, self.profile, limit=_SCREENING_LAYOUTS)
            except InputError:  # too many layouts; any other cause is met again below
                del self.pins[0]
        return fastest(asked, self.profile)

    def attempt(self, outline: Outline) -> _Trial | None:
        if outline in self.trials or outline in self.misses or not self.reaches_target(outline):
            return self.trials.get(outline)
        tokens = self._fixed_tokens(outline.size) or tokens_at(self.flops, outline.size)
        asked = self._plan_request(model_of(outline, self.request), tokens)
        return self._record(outline, asked, self._screen(asked))

    def _record(self, outline: Outline, asked: PlanRequest, plan: Plan | None) -> _Trial | None:
        fixed, steps = self._fixed_tokens(outline.size), 0
        if plan:
            exact = fixed / asked.workload.tokens if fixed else self.useful_s / plan.estimate.step_time_s
            steps = math.ceil(exact) if self.request.target_loss else int(exact)
        if not plan or not steps:
            self.misses[outline] = asked
            return None
        tokens, speed = steps * asked.workload.tokens, plan.estimate.tokens_per_s
        run = training_run(tokens, speed, self.cluster, self.request.price, self.request.reliability)
        loss = float(self.surface.loss(float(outline.size), float(tokens)))
        self.trials[outline] = _Trial(outline.size, asked, plan, steps, run, loss)
        return self.trials[outline]

    def _score(self) -> Callable[[_Trial], float]:
        """What to minimise: the loss, or with a target loss the days. Serving counts against both."""
        surface = self.surface
        if surface.rule:
            return lambda trial: abs(math.log(trial.size / surface.best_params(trial.flops)))

        def serving(trial: _Trial) -> float:
            return float(inference_flops(trial.size, surface.inference_tokens))

        if self.request.target_loss:
            return lambda trial: trial.run.days * (1 + serving(trial) / trial.flops)
        # A FLOP of inference is charged the loss that one more FLOP of training would have removed.
        size = surface.best_params(self.flops)
        charge = float(surface.gain_from_tokens(size, tokens_at(self.flops, size))) / self.flops
        return lambda trial: trial.loss + charge * serving(trial)

    def best(self) -> Outline:
        score = self._score()
        return min(self.trials, key=lambda outline: score(self.trials[outline]))

    def first_fit(self, offered: list[Outline]) -> None:
        """Try the law's size at a guessed speed, then smaller ones, until some layout fits."""
        size = float(self.surface.best_params(self.flops))
        for shrink in (1, 2, 6, 30, 1000):
            if trial := self.attempt(nearest(size / shrink, offered)):
                self.flops = trial.flops if self.useful_s else self.flops
                return
        raise NoAnswerError(self._why_none())

    def _why_none(self) -> str:
        if not self.misses:
            return (
                "No shape within the limits reaches the target loss. Allow more parameters, or a higher loss."
            )
        asked = self.misses[min(self.misses, key=lambda outline: outline.size)]
        ranking, tried = search(asked, self.profile), f"even for {count(asked.model.params)} parameters"
        if ranking.plans:
            return f"The budget does not cover one step, {tried}. Raise it, or use a smaller batch."
        advice = " ".join((ranking.why, *ranking.fixes, *ranking.notes))
        return f"No layout works, {tried} and a batch of {asked.workload.global_batch:,}. {advice}"

    def explore(self, offered: list[Outline]) -> None:
        """Try a ladder of sizes, extend it while the best is at an end, then try other widths."""
        self.first_fit(offered)
        centre = min(float(self.surface.best_params(self.flops)), max(each.size for each in offered))
        if self.misses:  # the law's size does not fit, so look just above the one that does
            centre = min(centre, 1.4 * self.best().size)
        for share in _LADDER:
            self.attempt(nearest(centre * share, offered))
        for _ in range(_STEPS_PAST_AN_END):
            size, sizes = self.best().size, [each.size for each in (*self.trials, *self.misses)]
            if size == min(sizes) or size == max(sizes):
                self.attempt(nearest(size / 1.5 if size == min(sizes) else size * 1.5, offered))
        best = self.best()
        if self.request.max_params and self.request.max_params < 1.4 * best.params:
            self.attempt(max(offered, key=lambda each: each.size))
        # The law knows only size, so among shapes of about the best size, speed decides.
        for side in (-1, 1):
            alike = [each for each in offered if 0.88 < each.size / best.size < 1.14]
            if others := [each for each in alike if side * (each.hidden - best.hidden) > 0]:
                self.attempt(nearest(best.size, others))

    def settle(self) -> _Trial:
        """The best shape, after a wider search of its layouts."""
        best = self.best()
        asked = self.trials[best].request
        for pins in _narrowings(self.request, self.cluster.chips):
            with suppress(InputError):  # too many layouts
                plan = fastest(asked.model_copy(update={"layout": pins}), self.profile, limit=_FINAL_LAYOUTS)
                self._record(best, asked, plan or self.trials[best].plan)
                break
        self.misses.pop(best, None)
        return self.trials[self.best()]

    def candidates(self) -> tuple[Candidate, ...]:
        best, rows = self.best(), []
        for outline in sorted((*self.trials, *self.misses), key=lambda each: each.size):
            trial = self.trials.get(outline)
            asked = trial.request if trial else self.misses[outline]
            model, batch = asked.model, asked.workload.global_batch
            shape = (model.params, model.active_params, model.layers, model.hidden, batch)
            if trial is None:
                rows.append(Candidate(*shape))
                continue
            estimate, tokens = trial.plan.estimate, int(trial.run.tokens)
            layout = f"{trial.plan.job.stack.framework} {layout_text(trial.plan.job)}"
            outcome = (tokens, trial.loss, trial.run.days, layout, outline == best)
            rows.append(Candidate(*shape, estimate.tokens_per_s, estimate.mfu, *outcome))
        return tuple(rows)


def best_on_cluster(
    request: BudgetRequest, bought: Purchase, law: Law, surface: Surface, profile: Profile | None
) -> tuple[ClusterPlan, int]:
    """The winning plan, and its size as the law counts parameters."""
    every = outlines(request, with_embeddings=law.counts != "non-embedding")
    offered = [each for each in every if each.params <= (request.max_params or math.inf)]
    if not offered:
        raise NoAnswerError(
            f"The smallest shape with a vocabulary of {request.vocab:,} has "
            f"{count(min(each.params for each in every))} parameters. "
            "Allow more parameters, or use a smaller vocabulary."
        )
    shapes = _ShapeSearch(request, bought, surface, profile)
    shapes.explore(offered)
    winner = shapes.settle()
    job = winner.plan.job
    config = to_hf_config(job.model, request.seq_len)
    plan = ClusterPlan(job, winner.plan.estimate, config, winner.steps, winner.run, shapes.candidates())
    return plan, winner.size
