"""Our trained parameters and peak memory against those of transformers, TRL and PEFT themselves.

python benchmarks/transformers_memory.py [--seed N] [--jobs N] [--layers N] [--keep FOLDER]
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from transformers_witness import priced, sampled_jobs, witnessed

WITHIN = 0.03


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument("--layers", type=int, default=6, help="to cut each preset to; 0 keeps them all")
    parser.add_argument("--keep", type=Path, help="a folder for the witness's answers, which are used again")
    options = parser.parse_args()
    jobs = sampled_jobs(options.jobs, options.seed, options.layers)
    with TemporaryDirectory() as temporary:
        answers = witnessed(jobs, options.keep or Path(temporary))
    errors, exact = [], 0
    for index, (job, answer) in enumerate(zip(jobs, answers, strict=True)):
        if "refused" in answer:
            print(f"{index}: refused: {answer['refused'][:200]}")
            continue
        ours = priced(job)
        errors.append(ours["peak_bytes"] / answer["peak_bytes"] - 1)
        exact += ours["trained_params"] == answer["trained_params"]
        if abs(errors[-1]) > WITHIN or ours["trained_params"] != answer["trained_params"]:
            missed = ours["trained_params"] - answer["trained_params"]
            print(
                f"{index}: peak {errors[-1]:+.1%}, parameters {missed:+}:",
                job.model.name,
                job.recipe.to_dict(),
            )
    sizes = np.abs(errors)
    print(f"{len(errors)} of {len(jobs)} jobs ran. Trained parameters are exact for {exact}.")
    print(f"The peak is within {WITHIN:.0%} for {np.sum(sizes <= WITHIN)}.")
    print(
        "Its error: median {:.1%}, 90th percentile {:.1%}, worst {:.1%}.".format(
            *np.quantile(sizes, (0.5, 0.9, 1))
        )
    )


if __name__ == "__main__":
    main()
