"""Other people's launch files, against the right values in their index."""

from launch_samples import checked, grade, samples_in

from meshplan.handoff.advice import Adviser


def test_each_real_launch_file_is_read_rightly_or_named(shared, monkeypatch):
    monkeypatch.setattr(Adviser, "advice", lambda self: None)  # its searches are left to the benchmark
    folder = shared / "launch-files"
    results = [(each, *checked(folder, each)) for each in samples_in(folder)]
    grades = {result[0]["file"]: grade(*result) for result in results}
    assert len(grades) >= 34
    assert {file: found for file, found in grades.items() if found[0] not in ("right", "named")} == {}
    # They are their trainers' own examples, so none breaks a rule.
    assert [result["refusal"] for _, status, result in results if not status and result["refusal"]] == []
