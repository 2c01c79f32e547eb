import pytest

from meshplan.catalog.hardware import hardware_named, hardware_names
from meshplan.cli.options import chip_counts
from meshplan.errors import InputError

ESTIMATE = ["estimate", "gpt2", "--seq-len", 1024, "--batch", 8, "--hardware", "h100", "--chips", 8]


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("64,128", ["64", "128"]),
        ("256,512", ["256", "512"]),
        ("48,96,192", ["48", "96", "192"]),
        ("16,384", ["16384"]),
        ("4,000", ["4000"]),
        ("96,192", "one number or two"),
        ("1,024,2,048", "within and between"),
        ("8,192,16,384", "within and between"),
    ],
)
def test_commas_in_chips(text, counts):
    if isinstance(counts, list):
        assert chip_counts([text]) == counts
    else:
        with pytest.raises(InputError, match=counts):
            chip_counts([text])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["budget", "--hardware", "h100", "--days", 9, "--chips", "64,128"], "a list of 2 clusters"),
        ([*ESTIMATE, "--chips", "64,128"], "a list of 2 clusters"),
        (["check", "train.sh", "--chips", "64,128"], "a list of 2 clusters"),
        ([*ESTIMATE, "--nodes", 4], "are --chips 32"),
        ([*ESTIMATE, "--override", "bf16_flops=1979"], "--override bf16_flops is '1979', far too little"),
        ([*ESTIMATE, "--override", "hbm_bandwidth=3.35G"], "far too little for bytes/s"),
        ([*ESTIMATE, "--override", "hbm_bytes=80"], "80Gi"),
    ],
)
def test_a_slip_is_caught(cli, arguments, message):
    done = cli(*arguments)
    assert (done.status, message in done.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("H100 80GB", "h100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA A800-SXM4-80GB", "a800"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA RTX A6000", "a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("AMD Instinct MI300X OAM", "mi300x"),
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU7x", "tpu-v7"),
        ("v5p", "tpu-v5p"),
    ],
)
def test_a_chip_is_known_by_the_name_that_its_tools_print(name, chip):
    assert hardware_named(name).name == chip


@pytest.mark.parametrize(
    "name",
    ["a10", "l4", "b100", "h400", "NVIDIA H100 NVL", "Tesla V100-SXM2-16GB", "A100-PCIE-40GB", "", "gpu"],
)
def test_another_chip_is_neither_taken_nor_suggested(name):
    with pytest.raises(InputError, match=f"Choose from {hardware_names()[0]}.*give a file"):
        hardware_named(name)


def test_a_name_that_fits_several_chips_lists_them():
    with pytest.raises(InputError, match="Did you mean a100-40gb or a100-80gb"):
        hardware_named("A100")
