import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks.compare.chart import main
from benchmarks.harness.workloads import WORKLOADS

RATES = {
    "pagewarden": [1, 30, 40],
    "llama-server": [10, 10, 99],
    "llama-server -kvu": [20] * 3,
    "OpenVINO 256": [15],
    "released": [90],
}
FIGURES = {
    "model": "<a> & b",
    "flags": "",
    "peers": {"llama-server": ["llama-server", "llama-server -kvu"], "OpenVINO": ["OpenVINO 256"]},
    "cpu": "cpu",
    "threads": 2,
    "rates": dict.fromkeys(WORKLOADS, RATES),
}


def draw(folder, *documents, flags=()):
    paths = [folder / f"{index}.json" for index in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(json.dumps(document))
    return CliRunner().invoke(
        main, [*map(str, paths), *flags, "--output", str(folder / "chart.svg")]
    )


def test_bars_are_in_proportion_and_the_ratio_is_to_the_fastest_peer(tmp_path):
    loss = FIGURES | {"rates": {"single": RATES | {"OpenVINO 256": [60]}}}
    assert draw(tmp_path, FIGURES, loss, flags=["--heading", "Q4_0"]).exit_code == 0
    chart = ElementTree.parse(tmp_path / "chart.svg")
    ours, llama, openvino = (
        [int(bar.get("width")) for bar in chart.findall(f"*[@class='{kind}']")[-2:]]
        for kind in ("ours", "llama", "openvino")
    )
    assert (ours, llama, openvino) == ([336, 168], [224, 112], [168, 336])
    ratios = [float(each.text[:-1]) for each in chart.findall("*[@class='ratio']")]
    assert ratios == [1.5] * len(WORKLOADS) + [0.5]
    assert [each.text for each in chart.findall("*[@class='heading']")] == ["Q4_0", "<a> & b"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (FIGURES | {"cpu": "another"}, "one machine"),
        (FIGURES | {"peers": {}}, "--llama-server"),
        ([], "1.json is not from"),
    ],
)
def test_files_that_make_no_chart_are_refused(tmp_path, other, message):
    result = draw(tmp_path, FIGURES, other)
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "chart.svg").exists()
