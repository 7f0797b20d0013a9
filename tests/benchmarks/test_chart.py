import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks.compare.chart import main
from benchmarks.harness.workloads import WORKLOADS

RATES = {"pagewarden": [1, 30, 40], "llama-server": [10, 10, 99], "llama-server -kvu": [20] * 3}
FIGURES = {
    "model": "<a> & b",
    "quantize": None,
    "cpu": "cpu",
    "threads": 2,
    "rates": dict.fromkeys(WORKLOADS, RATES),
}


def draw(folder, *documents):
    paths = [folder / f"{index}.json" for index in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(json.dumps(document))
    return CliRunner().invoke(main, [*map(str, paths), "--output", str(folder / "chart.svg")])


def test_bars_are_in_proportion_to_the_medians(tmp_path):
    loss = {"single": {"pagewarden": [10], "llama-server": [20]}}
    assert draw(tmp_path, FIGURES, FIGURES | {"quantize": "int8", "rates": loss}).exit_code == 0
    chart = ElementTree.parse(tmp_path / "chart.svg")
    ours, theirs, ratios = (
        chart.findall(f"*[@class='{kind}']") for kind in ("ours", "theirs", "ratio")
    )
    drawn = [int(a.get("width")) / int(b.get("width")) for a, b in zip(ours, theirs, strict=True)]
    expected = [1.5] * len(WORKLOADS) + [0.5]
    assert drawn[1:] == [float(each.text[:-1]) for each in ratios] == expected  # after the legend
    assert "<a> & b" in "".join(chart.getroot().itertext())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (FIGURES | {"model": "another"}, "one setup"),
        (FIGURES | {"rates": {"single": {"pagewarden": [1]}}}, "--llama-server"),
        ([], "1.json is not from"),
    ],
)
def test_files_that_make_no_chart_are_refused(tmp_path, other, message):
    result = draw(tmp_path, FIGURES, other)
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "chart.svg").exists()
