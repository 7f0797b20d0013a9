import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.errors import BenchmarkError
from benchmarks.streams.servers import check_stream
from benchmarks.streams.stand_in import take_activity
from pagewarden.v1 import inference_pb2 as pb


def test_a_run_on_all_three_servers():
    report = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.streams", "--streams=8", "--tokens=20", "--step-ms=2"],
        cwd=Path(__file__).parents[2],
        text=True,
    )
    rows = [re.split(r" *\| *", line) for line in report.splitlines() if line.startswith("|")]
    tokens_a_message = {row[1]: row[3] for row in rows[2:]}
    assert tokens_a_message.pop("bare grpc.aio") == "1.0 (1.0-1.0)"
    assert list(tokens_a_message) == ["pagewarden, 0 ms steps", "pagewarden, 2 ms steps"]
    assert re.search(r"allow 4,000 tokens a second: the worker was idle for [\d.]+%", report)


@pytest.mark.parametrize(
    ("text", "tokens", "complaint"),
    [(" w300 w301", 3, "has 2 tokens, not 3"), (" w300", 2, "text that is not its tokens'")],
)
def test_a_wrong_stream_gives_no_figure(text, tokens, complaint):
    with pytest.raises(BenchmarkError, match=complaint):
        check_stream("server", [pb.GenerateResponse(text=text, token_ids=[300, 301])], tokens)


def test_the_worker_is_idle_between_steps(tmp_path):
    log = tmp_path / "waits"
    log.write_text("100 103 1\n103 106 4\n108 110 4\n")
    activity = take_activity(log)
    assert (activity.idle_share, activity.streams_a_step) == pytest.approx((0.2, 3))
    assert log.read_text() == ""
