"""How well a probe and the estimate predict real runs on this machine: python benchmarks/probe.py."""

from statistics import median

MODELS = {
    "3M": {"layers": 4, "hidden": 256, "ffn": 704, "heads": 4, "kv_heads": 2, "vocab": 1024},
    "14M": {"layers": 4, "hidden": 512, "ffn": 1408, "heads": 8, "kv_heads": 4, "vocab": 2048},
}
LAYOUTS = ({}, {"recompute": "full"}, {"dp": 2, "zero": 0}, {"dp": 2}, {"tp": 2}, {"cp": 2}, {"pp": 2})


def main() -> None:
    from meshplan.engine.launch import world_for
    from meshplan.engine.probe import probe
    from meshplan.engine.run import Settings, prepare, train
    from meshplan.estimator.estimate import estimate_job
    from meshplan.search.describe import layout_text
    from meshplan.spec.job import Job

    profiles, rows = {ranks: probe(ranks) for ranks in (1, 2)}, []
    for name, model in MODELS.items():
        for layout in LAYOUTS:
            ranks = 2 if 2 in layout.values() else 1
            job = {
                "model": model | {"name": name},
                "cluster": {"hardware": "h100", "chips": ranks},
                "workload": {"seq_len": 256, "global_batch": 8, "precision": "fp32"},
                "layout": {"zero": 3, "micro_batch": 2} | layout,
            }
            rows.append(train(prepare(Job.parse(job), world_for(ranks), Settings(steps=5))).job)
    errors = {"the probe": [], "the probe and the other model's runs": []}
    for row in rows:
        probed, measured = profiles[row.cluster.chips], row.measured.step_time_s
        others = tuple(each for each in rows if each.model != row.model)
        for each, profile in zip(
            errors.values(), (probed, probed.model_copy(update={"runs": others})), strict=True
        ):
            each.append(estimate_job(row, profile).step_time_s / measured - 1)
        listed = " ".join(f"{each[-1]:+5.0%}" for each in errors.values())
        print(f"{row.model.name:>4} {measured:6.3f} s {listed}  {layout_text(row)}")
    for source, each in errors.items():
        print(f"From {source}: median {median(map(abs, each)):.0%}, {min(each):+.0%} to {max(each):+.0%}")


if __name__ == "__main__":
    main()
