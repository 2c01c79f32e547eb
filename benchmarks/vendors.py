"""Our top plan beside the vendor's own layout, for well-known pairs of model and chip.

A plan that is far quicker than the vendor's, at our price for both, may lean on a gap in the model.
"""

from meshplan.estimator.estimate import estimate_job
from meshplan.evidence.published import published_runs
from meshplan.search.describe import layout_text
from meshplan.search.request import PlanRequest
from meshplan.search.winner import fastest

# The source, the model and the chip. The first such run is taken.
PAIRS = [
    ("dgxc-25.01", "llama-3-8b", "h100"),
    ("dgxc-25.01", "gpt-3-175b", "h100"),
    ("dgxc-25.01", "llama-3.1-405b-kv16", "h100"),
    ("llama3-t4", "llama-3.1-405b", "h100"),
    ("bridge-26.04", "llama-3-70b", "h100"),
    ("bridge-26.04", "llama-3-70b", "gb300"),
    ("bridge-26.08", "deepseek-v3", "gb200"),
    ("bridge-26.08", "gpt-oss-120b", "gb200"),
    ("bridge-26.08", "qwen3-30b-a3b", "gb200"),
    ("bridge-26.08", "qwen3-235b-a22b", "gb300"),
    ("bridge-26.04", "qwen3-235b-a22b", "h100"),
    ("deepseek-v3", "deepseek-v3", "h800"),
    ("maxtext-v5p", "maxtext-128b", "tpu-v5p"),
    ("tpu-recipes-v6e", "llama-2-70b", "tpu-v6e"),
    ("tpu-recipes-v7", "llama-3-70b", "tpu-v7"),
]
# Held as the vendor had them. fp8 attention is not, as no trainer that we export to has it.
NUMERICS = ("optimizer", "optimizer_state", "gradients", "routing", "capacity_factor")


def main():
    runs = {}
    for run in published_runs():
        runs.setdefault((run.source.key, run.model.name, run.cluster.hardware_name), run)
    for run in map(runs.__getitem__, PAIRS):
        theirs = estimate_job(run)
        recipe = {key: theirs.recipe[key] for key in NUMERICS}
        ours = fastest(
            PlanRequest(model=run.model, cluster=run.cluster, workload=run.workload, recipe=recipe)
        )
        print(
            f"{run.model.name} on {run.cluster.chips:,} {run.cluster.hardware_name}, {run.source.key}: "
            f"measured {run.measured.step_time_s:.3g} s\n"
            f"  theirs {theirs.step_time_s:.3g} s, {theirs.memory.verdict}: {layout_text(run)}\n"
            f"  ours {ours.estimate.step_time_s / theirs.step_time_s - 1:+.0%}: {layout_text(ours.job)}"
        )


if __name__ == "__main__":
    main()
