import contextlib
import gzip
import json

import pytest
from diagnosis.made_up import FLASH, GEMM, NORM, causes, collective, event, trace
from hypothesis import given
from hypothesis import strategies as st
from jobs import job

from meshplan.diagnosis.diagnose import diagnose
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.readers import trace_events
from meshplan.readers.stream import Text

WORK = [(GEMM, 0.6), (FLASH, 0.2), (NORM, 0.1)]
HEALTHY = trace([*WORK, collective(0.02, 4, range(8))], world=8)


def world(step, ranks, **options):
    return [trace(step(rank), rank=rank, world=ranks, **options) for rank in range(ranks)]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20), st.booleans()), min_size=1, max_size=30))
def test_unions_agree_with_counting_each_millisecond(kernels):
    events = [
        event("kernel", "ncclKernel_" if sends else GEMM, at / 1e3, n / 1e3) for at, n, sends in kernels
    ]
    ticks = [
        {tick for at, n, sends in kernels if sends == kind for tick in range(at, at + n)} for kind in (0, 1)
    ]
    result, busy = diagnose(traces=[Text("bare.json", json.dumps(events))]), ticks[0] | ticks[1]
    (device,) = result.devices
    counted = [max(busy) + 1 - min(busy), len(busy), len(ticks[1] - ticks[0])]
    assert [1e3 * each for each in (device.span_s, device.busy_s, device.exposed_comm_s)] == pytest.approx(
        counted
    )
    assert sum(part.measured_s for part in result.parts) == pytest.approx(device.span_s)


def test_a_healthy_trace_is_split_by_kind_of_work():
    result = diagnose(traces=[HEALTHY])
    assert (causes(result), result.measured_s) == ([], pytest.approx(0.92))
    parts = {"matmuls": 0.6, "attention": 0.2, "other kernels": 0.1, "data-parallel traffic": 0.02}
    assert {each.part: each.measured_s for each in result.parts} == pytest.approx(parts)
    assert result.traffic[0].bus_bandwidth == pytest.approx(4e9 * 7 / 8 / 0.02)


def test_waiting_is_told_from_transfer():
    def step(rank):
        slow = rank == 5
        return [(name, time * (1 + slow / 2)) for name, time in WORK] + [
            collective(0.47 - 0.45 * slow, 4, range(8))
        ]

    result = diagnose(traces=world(step, 8))
    assert causes(result) == ["slow-rank"]
    assert (result.suspects[0].evidence[:7], result.suspects[0].explains_s) == (
        "Rank 5 ",
        pytest.approx(0.45),
    )
    assert [each.waiting_s for each in result.devices] == pytest.approx([1.8] * 5 + [0] + [1.8] * 2)
    alone = diagnose(traces=world(step, 8)[:1])
    assert causes(alone) == ["node-links", "slow-rank"]
    assert "cannot tell" in alone.summary


def test_a_slow_network_shows_on_every_rank():
    result = diagnose(traces=world(lambda rank: [*WORK, collective(0.75, 4, range(16))], 16))
    assert [(each.cause, each.certainty) for each in result.suspects] == [("network", "shown")]
    assert "5 GB/s of 400" in result.suspects[0].evidence


def test_a_rank_that_is_slow_only_in_matmuls_has_busy_experts():
    def step(rank):
        return [
            (GEMM, 0.6 + 0.3 * (rank == 1)),
            (FLASH, 0.2),
            ("deep_ep::intranode::combine", 0.32 - 0.3 * (rank == 1)),
        ]

    assert causes(diagnose(traces=world(step, 4))) == ["expert-imbalance"]


def test_a_heavy_stage_is_told_from_a_slow_rank_by_the_job():
    def step(rank):
        return [(GEMM, 0.6 + 0.5 * (rank > 1)), ("ncclDevKernel_SendRecv", 0.6 - 0.5 * (rank > 1))]

    assert causes(diagnose(job(chips=4, pp=2), traces=world(step, 4)))[0] == "stage-imbalance"
    assert {"slow-rank", "stage-imbalance"} <= set(causes(diagnose(traces=world(step, 4))))


@pytest.mark.parametrize(
    ("cause", "step"),
    [
        ("data-loading", [("loader", 0.4), *WORK]),
        ("data-loading", [("idle", 0.6), *WORK]),
        ("small-work", [(NORM, 0.001), ("idle", 0.002)] * 50),
        ("allocator", [*WORK, ("cudaFree", 0.2), *WORK]),
        ("attention-kernel", [(GEMM, 0.6), ("void at::native::cunn_SoftMaxForward<8>", 0.3)]),
        ("periodic-pauses", lambda number: [*WORK, ("idle", 2 * (number % 4 == 2)), *WORK]),
    ],
)
def test_what_one_gpu_shows(cause, step):
    assert causes(diagnose(traces=[trace(step, steps=14)])) == [cause]


def test_each_kind_of_work_stands_beside_its_estimate():
    asked = job(tp=2)
    due = estimate_job(asked).breakdown_s
    step = [(GEMM, due.matmul), (FLASH, due.attention), (NORM, due.memory_bound + due.optimizer + due.matmul)]
    step += [collective(due.tp, 100, (0, 1), "TENSOR_MODEL_PARALLEL_GROUP")]
    result = diagnose(asked, traces=[trace(step, world=8)])
    parts = {each.part: each for each in result.parts}
    for name in ("matmuls", "attention", "tensor-parallel traffic"):
        assert parts[name].measured_s == pytest.approx(parts[name].expected_s, rel=1e-3)
    assert sum(each.expected_s for each in result.parts) == pytest.approx(result.expected_s)
    assert causes(result)[0] == "unfused-kernels"
    assert not {"network", "node-links", "data-loading", "attention-kernel"} & set(causes(result))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: json.dumps(json.loads(text), indent=4).replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))),
        lambda text: text.replace("{", '{"stackFrames": "' + "x" * 5000 + '", ', 1),
        lambda text: text.replace('"kernel"', '"Kernel"').replace("vectorized", "a\tb"),
    ],
)
def test_traces_as_people_save_them_and_in_many_blocks(change, monkeypatch):
    right = diagnose(traces=[HEALTHY])
    monkeypatch.setattr(trace_events, "MAX_EVENT", 1500)
    monkeypatch.setattr("meshplan.readers.stream.MIB", 256)
    assert diagnose(traces=[Text(HEALTHY.name, change(HEALTHY.content))]) == right


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_gives_what_it_has(pack):
    data = pack(trace(WORK, steps=400).content.encode())
    result = diagnose(traces=[Text("cut", data[: len(data) // 2])])
    assert "cut is cut short" in result.notes[0]
    assert (result.measured_s, causes(result)) == (pytest.approx(0.9), [])
    assert result.devices[0].span_s == pytest.approx(180, rel=0.15)


def test_damage_is_stepped_over_and_counted():
    result = diagnose(traces=[Text("torn", HEALTHY.content.replace('"dur": 100000', '"dur": 1{"x', 1))])
    assert "1 damaged" in result.notes[0]
    assert result.devices[0].busy_s == pytest.approx(4 * 0.92 - 0.1)


def test_the_environment_is_never_echoed():
    secret = trace(
        [*WORK, collective(0.02, 4, (0, 1), "hunter2")], env={"HF_TOKEN": "hunter2"}, traceName="hunter2"
    )
    assert "hunter2" not in json.dumps(diagnose(traces=[secret]).to_dict())
    with pytest.raises(InputError) as refusal:
        diagnose(traces=[Text("cut", secret.content[: secret.content.index("traceEvents")])])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("asked", "traces", "message"),
    [
        (None, [Text("a", "step 1")], "not a profiler trace"),
        (None, [Text("a", "")], "not a profiler trace"),
        (None, [trace([("loader", 1)])], "no GPU kernels"),
        (None, [HEALTHY, HEALTHY], "rank 0 is also in"),
        (job(hardware="b200"), [HEALTHY], "measured on h100, not on b200"),
        (job(chips=16), [HEALTHY], "on 8 ranks, but the job has 16"),
    ],
)
def test_refusals(asked, traces, message):
    with pytest.raises(InputError, match=message):
        diagnose(asked, traces=traces)


@given(
    st.lists(
        st.tuples(
            st.integers(0, 5000), st.integers(0, 9), st.sampled_from([*'0-"[]{},e', "", "1e999", "null"])
        )
    )
)
def test_a_damaged_trace_gives_sound_json_or_is_refused(edits):
    text = HEALTHY.content
    for at, length, insert in edits:
        text = text[:at] + insert + text[at + length :]
    with contextlib.suppress(InputError):
        assert json.dumps(diagnose(traces=[Text("torn", text)]).to_dict(), allow_nan=False)
