"""The CPU time of searches and estimates, beside llm-analysis: python benchmarks/search.py

llm-analysis goes into an environment of its own, under .cache/.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from itertools import cycle, islice
from pathlib import Path

from meshplan.evidence.published import published_rows

ESTIMATE = "llama-3-70b --hardware h100 --chips 512 --seq-len 8192 --batch 512 --tp 8"
SEARCHES = [
    "llama-3-70b --hardware h100 --chips 512 --seq-len 8192 --batch 512 --tokens 15T",
    "deepseek-v3 --hardware h800 --chips 2048 --seq-len 4096 --batch 15360",
    "llama-3.1-405b --hardware h100 --chips 16384 --seq-len 8192 --batch 2048",
    "deepseek-v3 --hardware h100 --chips 131072 --seq-len 4096 --batch 131072",
    "kimi-k2 --hardware h100 --chips 15360 --seq-len 4096 --batch 15360",
    "llama-3-8b --hardware rtx-4090 --chips 1 --seq-len 2048 --batch 16 --lora 16",
    "llama-3-70b --hardware h200,b200,gb200,tpu-v5p --days 90 --tokens 15T --seq-len 8192 --batch 2048",
    # The worst that we have found: counts with very many divisors, and long sequences.
    "qwen3-235b-a22b --hardware h100 --chips 110880 --seq-len 4096 --batch 110880",
    "kimi-k2 --hardware gb200 --chips 122880 --seq-len 131072 --batch 122880",
]
PEER = """
import itertools, logging, time
from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
from llm_analysis.config import *
logging.disable(logging.CRITICAL)
# Near Llama 3 70B: it needs an MLP that is a whole multiple of the width.
model = ModelConfig("70b", 80, 64, 8192, 128256, 8192, num_key_value_heads=8, ffn_embed_dim=32768)
gpu, dtype, priced, start = get_gpu_config_by_name("h100-sxm-80gb"), DtypeConfig(), 0, time.process_time()
for _, tp, pp in itertools.product(range(100), (4, 8), (4, 8, 16)):
    layout = ParallelismConfig(tp_size=tp, pp_size=pp, dp_size=512 // (tp * pp), sp_size=tp)
    LLMAnalysis(model, gpu, dtype, layout).training(
        batch_size_per_gpu=1, global_batch_size=512, seq_len=8192,
        activation_recomputation=ActivationRecomputation.FULL, ds_zero=DSZeRO.STAGE_1,
    )
    priced += 1
print(priced / (time.process_time() - start))
"""


def run(arguments, repeats=3):
    """The median CPU time from start to exit, the peak memory in MB, and the first line of the output."""
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen([sys.executable, "-m", "meshplan", *arguments], stdout=output)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(usage.ru_utime + usage.ru_stime)
            process.returncode = status
            output.seek(0)
            text = output.readline()
        assert status == 0, arguments
    return sorted(times)[repeats // 2], usage.ru_maxrss / 1024, text


def peer_rate():
    folder = Path(__file__).parents[1] / ".cache" / "llm-analysis"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", "llm-analysis==0.2.2"], check=True)
        (folder / "ready").touch()
    done = subprocess.run([folder / "bin" / "python", "-c", PEER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


def searches():
    single = run(["estimate", *ESTIMATE.split()], 5)[0]
    print(f"estimate {ESTIMATE}\n  {single:.2f} s")
    for search in SEARCHES:
        cpu, memory, text = run(["plan", *search.split(), "--json"])
        result = json.loads(text)
        counts = (
            f"{result['searched']:,} priced, {result['ruled_out']:,} ruled out, " if "plans" in result else ""
        )
        print(
            f"plan {search}\n  {counts}{cpu:.2f} s, {cpu / single:.1f} times the estimate, {memory:.0f} MB",
            flush=True,
        )


def main():
    searches()
    with tempfile.TemporaryDirectory() as folder:
        jobs, few = Path(folder, "jobs.jsonl"), Path(folder, "runs.jsonl")
        for count in (10_000, 100_000):
            rows = islice(cycle(published_rows()), count)
            with jobs.open("w") as file:
                file.writelines(json.dumps(row | {"source": None}) + "\n" for row in rows)
            cpu, memory, _ = run(["estimate", str(jobs), "--json"], 3 if count == 10_000 else 1)
            print(f"estimate {count:,} jobs: {cpu:.2f} s, {memory:.0f} MB")
        few.write_text("\n".join(map(json.dumps, published_rows()[:3])))
        cpu = run(["calibrate", "--runs", str(few), "-o", f"{folder}/profile.json", "--force"])[0]
        print(f"calibrate from 3 runs: {cpu:.2f} s")
    print(f"llm-analysis 0.2.2: {peer_rate():,.0f} layouts a CPU-second")


if __name__ == "__main__":
    main()
