import contextlib
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from meshplan.errors import InputError
from meshplan.readers import log_series
from meshplan.readers.jobs import job_from
from meshplan.readers.logs import read_log

EXAMPLE = (Path(__file__).resolve().parents[2] / "examples" / "megatron.log").read_text()


def job(batch=128, seq_len=8192, chips=16):
    return job_from(
        {
            "model": "llama-3-8b",
            "cluster": {"hardware": "h100", "chips": chips},
            "workload": {"seq_len": seq_len, "global_batch": batch},
            "layout": {"tp": 2},
        }
    )


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "train.log"

    def run(content, **figures):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(path, job(**figures))

    return run


def megatron(step, seconds, batch=128):
    time = f"elapsed time per iteration (ms): {seconds * 1e3}"
    return f"iteration {step}/ 99 | {time} | global batch size: {batch} |\n"


def test_the_example(read):
    reading = read(EXAMPLE)
    assert reading.step_time_s == pytest.approx(6.4091)
    assert (reading.trainer, reading.steps, reading.warm_up_steps, reading.notes) == ("Megatron", 9, 1, ())
    assert (reading.allocated_gib, reading.reserved_gib) == (48.5, 51)
    assert (reading.measured.peak_memory_gib, reading.measured.memory_kind) == (48.5, "allocated")


# Each logs step n of 4 seconds, in which a chip does 65,536 tokens.
LINES = [
    ("Megatron", lambda n: f"iteration {n}/ 99 | elapsed time per iteration (s): 4.00 | lm loss: 2 |\n"),
    ("NeMo", lambda n: f"iteration 3/9 | global_step: {n} | train_step_timing in s: 4 | consumed: 1\n"),
    ("NeMo", lambda n: f"\rEpoch 0: 2%|#| [00:10, global_step={n}.00, train_step_timing in s=4.000]"),
    ("MaxText", lambda n: f"completed step: {n}, seconds: 4.000, Tokens/s/device: 16384.0, loss: 2\n"),
    (
        "torchtitan",
        lambda n: f"\x1b[31mstep: {n:2} \x1b[32mloss: 2.1 grad_norm: 1 \x1b[34mtps: 16,384  mfu: 4%\n",
    ),
    ("DeepSpeed", lambda n: f"steps: {n} loss: 2.1000 iter time (s): 4.000 samples/sec: 32.000\n"),
    (
        "DeepSpeed",
        lambda n: f"[2026-01-02 03:04:{4 * n:02},500] [INFO] global_step={n}, CurrSamplesPerSec=300.1,\n",
    ),
    (
        "nanotron",
        lambda n: f"iteration: {n} / 9 | elapsed_time_per_iteration_ms: 4K | global_batch_size: 128 |\n",
    ),
    ("DeepSpeed", lambda n: f"epoch=0/micro_step={n}/global_step={n}, CurrSamplesPerSec=32.0, Mem\n"),
]


@pytest.mark.parametrize(("trainer", "line"), LINES)
def test_each_trainer_with_three_ranks_printing(read, trainer, line):
    reading = read("".join(line(step) * 3 for step in range(1, 7)))
    assert (reading.trainer, reading.steps, reading.warm_up_steps) == (trainer, 5, 1)
    assert reading.step_time_s == pytest.approx(4)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(": ", ": \x1b[1;32m").replace("\n", "\x1b[0m\n 7: "),
        lambda text: text.encode().replace(b"|\n", b"|\n\xff\xfe\0\0\n"),
        lambda text: text + "[INFO] [config.py:976:print]   world_size ................... 8\n",
        lambda text: "x" * 3_000_000 + text,
        lambda text: "x" * (2**20 - 1000) + "\n" + text,
        lambda text: text + " iteration 11/ 99 | elapsed time per iteration (ms): 64",
    ],
)
def test_logs_as_people_save_them(read, change):
    assert read(change(EXAMPLE)) == read(EXAMPLE)


@pytest.mark.parametrize("steps", [[(10, 4.4), (20, 4), (30, 4)], [(501, 60), (502, 4), (503, 4)]])
def test_a_first_interval_or_a_restart_is_warm_up(read, steps):
    reading = read("".join(megatron(*step) for step in steps))
    assert (reading.step_time_s, reading.steps, reading.warm_up_steps) == (4, 2, 1)


def test_a_batch_ramp_is_left_out(read):
    reading = read("".join(megatron(n, 2, 64) if n < 9 else megatron(n, 4) for n in range(1, 13)))
    assert (reading.step_time_s, reading.steps) == (4, 4)
    assert "8 steps at another batch size" in reading.notes[0]


def test_a_second_run_is_pointed_out(read):
    reading = read("".join(megatron(n, seconds) for seconds in (4, 9) for n in range(1, 7)))
    assert reading.step_time_s == 4
    assert "start over, and then take 9.00 s each" in reading.notes[0]


def test_the_logs_of_ranks_one_after_another_are_one_run(read):
    reading = read("".join(megatron(n, 4) for _ in range(3) for n in range(1, 9)))
    assert (reading.steps, reading.notes) == (7, ())


@pytest.mark.parametrize(
    "line",
    [
        lambda n: f"iter {n}: loss 3.1234, time 13000.00ms, mfu 41.20%\n",
        lambda n: f"step {n}/99 | Loss 3.1 | step_time: 13.0s | data time: 0.2s\n",
        lambda n: f"step: {n} | loss: 3.1 | lr 6e-4 | dt: 13000.00ms | tok/sec: 9\n",
        lambda n: f"2026-01-02 03:{n * 13 // 60:02}:{n * 13 % 60:02},250 INFO step={n} loss=3.1\n",
        lambda n: f"[2026-01-02T03:{n * 13 // 60:02}:{n * 13 % 60:02}] {{'step': {n}, 'loss': 3.1}}\n",
    ],
)
def test_a_training_loop_of_ones_own(read, line):
    evaluation = "step 500: val loss 3.0, time 90000ms\n"
    reading = read("".join(line(n) + evaluation for n in range(1, 20)))
    assert reading.step_time_s == pytest.approx(13)
    assert "optimizer step" in reading.notes[-1]


@pytest.mark.parametrize("title", ["Running tokenizer on dataset 0", "Map (num_proc=8)", "Evaluating 2"])
def test_a_longer_bar_of_something_else_is_not_training(read, title):
    other = "".join(f"\r{title}: 50%|# | {n}/90 [{n:02}:00<10:00, 60.00s/it]" for n in range(1, 50))
    assert read(other + "\n" + progress_bars([13] * 9)).step_time_s == pytest.approx(13, rel=0.002)


REFUSALS = [
    (EXAMPLE, {"batch": 256}, "global_batch 128, but the job has 256"),
    (EXAMPLE, {"seq_len": 4096}, "seq_len 8192, but the job has 4096"),
    (EXAMPLE, {"chips": 32}, "chips 16, but the job has 32"),
    (LINES[3][1](5), {"batch": 64}, "65,536 tokens for each device"),
    ("local batch size 1, global batch size 32, sequence length 8192,\n" + LINES[4][1](5), {}, "batch 32"),
    ("  num_layers ...... 24\n" + EXAMPLE, {}, "model.layers 24, but the job has 32"),
    ("Model llama3 1B size: 1,235,814,400 total parameters\n" + EXAMPLE, {}, "1.24B parameters"),
    ("CUDA capacity: NVIDIA B200 with 178.36GiB memory\n" + EXAMPLE, {}, "on b200, not on h100"),
    ("Total train batch size (w. parallel, distributed & accumulation) = 1,024\n", {}, "batch 1024"),
    ("Loading checkpoint shards: 50%|## | 2/4 [00:09<00:09,  4.50s/it]\n", {}, "no step times"),
    (megatron(1, 60), {}, "no timed step past the warm-up"),
    ("", {}, "Looked for 'elapsed time per iteration'"),
    (gzip.compress(EXAMPLE.encode())[:-20], {}, "unfinished gzip"),
    (b"PK\x03\x04....", {}, "an archive"),
    (bytes(1000), {}, "not a text file"),
]


@pytest.mark.parametrize(("text", "figures", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals(read, text, figures, message):
    with pytest.raises(InputError, match=message):
        read(text, **figures)


def test_other_switches_than_the_jobs_are_warned_of(read):
    notes = read("  recompute_granularity ...... full\n  fp8 ...... hybrid\n" + EXAMPLE).notes
    assert ["recomputation is full" in notes[0], "fp8 is hybrid" in notes[1]] == [True, True]


def progress_bars(times, description=None):
    """tqdm's own output on a clock of ours, as the Trainer drives it, with an evaluation after step 10."""
    out, now = io.StringIO(), [0.0]

    def bar(total, description):
        made = tqdm(total=total, desc=description, file=out, miniters=1)
        made._time, made.start_t, made.last_print_t = lambda: now[0], now[0], now[0]
        return made

    def advance(each, seconds):
        now[0] += seconds
        each.update()

    with bar(4, "Loading checkpoint shards") as loading:
        for _ in range(4):
            advance(loading, 500)
    with bar(len(times), description) as training:
        for step, seconds in enumerate(times, 1):
            advance(training, seconds)
            training.refresh()
            if step == 10:
                with bar(50, None) as evaluation:
                    for _ in range(50):
                        advance(evaluation, 0.2)
    return out.getvalue()


@pytest.mark.parametrize(("step_s", "description"), [(13.0, None), (1.37, "Train"), (0.42, None)])
def test_a_progress_bar_gives_each_steps_own_time(read, step_s, description):
    times = [30, *(step_s * (1 + step % 3 / 10) for step in range(2, 41))]
    reading = read(progress_bars(times, description))
    times[10] += 10
    assert reading.trainer == "Hugging Face Trainer"
    assert [time for _, time in reading.series] == pytest.approx(times[1:], rel=0.04, abs=0.03)


def swift(n):
    clock = f"'elapsed_time': '{n * 13 // 60}m {n * 13 % 60}s'"
    return f"{{'global_step/max_steps': '{n}/99', {clock}, 'memory(GiB)': '70.5', 'train_speed(s/it)': 13}}\n"


def llama_factory(n):
    clock = f"1 day, 0:{n * 13 // 60:02}:{n * 13 % 60:02}"
    return json.dumps({"current_steps": n, "elapsed_time": clock, "vram_allocated": 70.5}) + "\n"


@pytest.mark.parametrize(
    ("trainer", "text", "kind"),
    [
        ("ms-swift", "".join(map(swift, range(5, 60, 5))), "reserved"),
        ("LLaMA-Factory", "".join(map(llama_factory, range(1, 30))), "allocated"),
        ("Hugging Face", progress_bars([13] * 9) + "{'memory/max_allocated (GiB)': '70.5'}", "allocated"),
        ("Hugging Face", "{'train_steps_per_second': '0.077', 'memory(GiB)': 70.5}", "reserved"),
    ],
    ids=range(4),
)
def test_the_fine_tuning_front_ends(read, trainer, text, kind):
    reading = read(text)
    assert reading.trainer.startswith(trainer)
    assert reading.step_time_s == pytest.approx(13, rel=0.002)
    assert (reading.measured.peak_memory_gib, reading.measured.memory_kind) == (70.5, kind)


def test_a_long_run_is_sampled_evenly(read, monkeypatch):
    monkeypatch.setattr(log_series, "MAX_SAMPLES", 500)
    reading = read("".join(megatron(n, n / 1000) for n in range(1, 10_001)))
    assert reading.steps == 9999
    assert reading.step_time_s == pytest.approx(5, rel=0.1)


def test_memory_does_not_grow_with_the_file(read):
    content = gzip.compress(b"x" * 60_000_000 + EXAMPLE.encode(), compresslevel=1)
    job()
    tracemalloc.start()
    try:
        assert read(content).steps == 9
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_real_logs(shared):
    folder = shared / "cluster-logs" / "training"
    for right in json.loads((folder / "index.json").read_text())["files"]:
        # MaxText's 196,608 tokens are spread over 4 devices.
        figures = right.get("global_batch", 24), right.get("seq_len", 8192), right.get("chips", 4)
        reading = read_log(folder / right["file"], job(*figures))
        assert right["framework"].split()[0] in (reading.trainer.lower(), "deepspeed")
        assert reading.step_time_s == pytest.approx(right["step_time_s"], rel=1e-4)
        assert reading.steps == len(right["steady_values_s"])
        assert reading.reserved_gib == right.get("peak_memory_gib", reading.reserved_gib)


@settings(max_examples=200)
@given(
    st.sampled_from(LINES),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 5), st.text("019.,e+- \n", max_size=9))),
)
def test_damaged_logs_give_a_sound_measurement_or_are_refused(read, kind, edits):
    text = "".join(map(kind[1], range(1, 6)))
    for at, length, insert in edits:
        text = text[:at] + insert + text[at + length :]
    with contextlib.suppress(InputError):
        assert 0 < read(text).step_time_s < 1e6
