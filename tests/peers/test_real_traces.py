"""Other people's traces, against readings that were made without our code."""

import json

import pytest
from diagnosis.made_up import causes

from meshplan.diagnosis.diagnose import diagnose

pytestmark = pytest.mark.peers


def test_real_traces_match_the_reference_readings(shared):
    known = {
        "llm-pp4": ["stage-imbalance"],
        "llm-tp4": ["slow-rank"],
        "resnet-": ["slow-rank"],
        "deepsee": [],
    }
    for right in json.loads((shared / "diagnosis" / "index.json").read_text())["traces"]:
        result = diagnose(traces=[shared / "diagnosis" / right["file"]])
        for device, reading in zip(result.devices, right["own"].get("devices", ()), strict=False):
            figures = [reading[f"{key}_us"] / 1e6 for key in ("span", "busy", "exposed_comm")]
            assert [device.span_s, device.busy_s, device.exposed_comm_s] == pytest.approx(figures, rel=1e-4)
        assert len(result.devices) == len(right["own"].get("devices") or right["own"]["mean_forward_us"])
        assert causes(result)[:1] == known.get(right["file"][:7], causes(result)[:1])
        if "authors" in right:
            lost = right["authors"]["step_s"] - right["authors"]["ideal_step_s"]
            assert result.suspects[0].explains_s == pytest.approx(lost, rel=0.25)
        if right["file"].startswith("resnet"):
            assert result.suspects[0].evidence.startswith("Rank 3 comes late")
