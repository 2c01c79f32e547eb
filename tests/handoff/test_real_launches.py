"""Other people's launch files, against the right values in their index."""

from launch_samples import checked, grade, samples_in

NOT_YET_READ = ("axolotl/", "torchtune/", "LLaMA-Factory/examples/train", "open-r1/recipes/OpenR1")


def test_each_real_launch_file_is_read_rightly_or_named(shared):
    folder = shared / "launch-files"
    samples = [each for each in samples_in(folder) if not each["file"].startswith(NOT_YET_READ)]
    grades = {each["file"]: grade(each, *checked(folder, each)) for each in samples}
    assert len(grades) >= 16
    assert {file: found for file, found in grades.items() if found[0] not in ("right", "named")} == {}
