import hashlib
import json
import signal

import pytest
from google.protobuf import text_format
from grpc_health.v1 import health_pb2

import pagewarden
from pagewarden.cli._generate import generate
from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import PATIENCE, piece, status
from tests.client.terminal import run, run_on_terminal, start
from tests.support.server import wait_until

CONTROLS = "\x1b[2J\x9b0m\rover\u202e[bold]x[/]"
CONTROLS_SHOWN = r"\x1b[2J\x9b0mover\u202e[bold]x[/]"


def test_every_keyword_has_a_flag():
    flags = {parameter.name for parameter in generate.params}
    assert set(pagewarden.GenerateOptions.__annotations__) - flags == {
        "chat",
        "negative_chat",
        "continue_last",
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "Hi --system=S --guidance-scale=2 --negative-prompt=No",
            """chat { messages: [{role: "system" content: "S"}, {role: "user" content: "Hi"}] }
            guidance { scale: 2  negative_chat {
              messages: [{role: "system" content: "S"}, {role: "user" content: "No"}] } }""",
        ),
        (
            "- --raw --negative-prompt=No --temperature=0 --max-queue-time=0",
            r"""prompt: "é\r\n"  guidance { negative_prompt: "No" }
            sampling { temperature: 0 }  max_queue_time {}""",
        ),
        (
            "--prompt-ids=1,2 --stop=a --stop=b --stop-token-ids=3 --logit-bias=4=-1.5",
            """prompt_ids { ids: [1, 2] }  stop: ["a", "b"]  stop_token_ids: 3
            sampling { logit_bias { key: 4 value: -1.5 } }""",
        ),
    ],
)
def test_flags_reach_the_request(scripted, arguments, expected):
    stdin = "é\r\n".encode("utf-8-sig")
    run(scripted.address, "generate", "--request-id=a", *arguments.split(), stdin=stdin)
    assert scripted.requests == [text_format.Parse(expected, pb.GenerateRequest(request_id="a"))]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate", "PROMPT"),
        ("generate -", "UTF-8"),
        ("generate Hi --raw --system=S", "--system"),
        ("generate Hi --logprobs=1", "--json"),
        ("generate Hi --logit-bias=4", "--logit-bias"),
        ("generate Hi --seed=-1", "seed"),
        ("stats --timeout=nan", "--timeout"),
        ("stats --server=", "--server"),
        ("stats --server=nonsense,more", "'nonsense'"),
        ("stats --tls-ca=missing.pem", "missing.pem"),
        ("top --interval=nan", "--interval"),
        ("chat", "UTF-8"),
        ("key --stdin", "UTF-8"),
        ("requests", "UNAVAILABLE"),
        ("stats", "UNAVAILABLE"),
        ("nonsense", "nonsense"),
    ],
)
def test_an_error_is_one_line(dead_address, arguments, cause):
    result = run(dead_address, *arguments.split(), stdin=b"\xff")
    assert (result.returncode > 0, result.stdout) == (True, "")
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_a_usage_error_as_json(dead_address):
    result = run(dead_address, "stats", "--nonsense", "--json")
    assert result.returncode == 2
    assert "--nonsense" in json.loads(result.stderr)["error"]["message"]


def test_choices_are_shown_one_after_another(scripted):
    scripted.messages = [piece("b", 1), piece("a"), piece("B", 1, last=True), piece("A", last=True)]
    result = run(scripted.address, "generate", "Hi", "-n2")
    assert result.stdout == "--- choice 0 ---\naA\n--- choice 1 ---\nbB\n"


def test_model_output_is_exact_in_a_pipe_and_harmless_on_a_terminal(scripted):
    scripted.messages = [piece(CONTROLS[:1]), piece(CONTROLS[1:], last=True, seed=7)]
    assert run(scripted.address, "generate", "Hi").stdout == CONTROLS + "\n"
    answer, summary = run_on_terminal(scripted.address, "generate", "Hi").splitlines()
    assert answer == CONTROLS_SHOWN
    assert "seed 7" in summary


def test_a_server_message_is_one_harmless_line(scripted):
    scripted.error = status("DRAINING", message=f"{CONTROLS}\nmore")
    assert run_on_terminal(scripted.address, "stats") == f"Error: {CONTROLS_SHOWN} more\n"


def test_the_ledger_for_people(scripted):
    scripted.ledger = pb.CacheStatsResponse(
        replica_id=CONTROLS, free_pages=1000, cached_pages=30, reserved_pages=5
    )
    lines = run_on_terminal(scripted.address, "stats").splitlines()
    assert lines[0] == f"Replica {CONTROLS_SHOWN}"
    assert ["Available", "pages", "1,025"] in [line.split()[:3] for line in lines]


def test_text_that_stdout_cannot_encode(scripted):
    scripted.messages = [piece("é", last=True)]
    result = run(scripted.address, "generate", "Hi", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stdout) == (0, "\\xe9\n")


def test_health_fails_unless_serving(scripted):
    scripted.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    scripted.health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
    result = run(scripted.address, "health", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, {"status": "NOT_SERVING"})
    assert run(scripted.address, "health", "--liveness").returncode == 0


def test_a_silent_server_times_out(scripted):
    scripted.hold = True
    result = run(scripted.address, "stats", "--timeout=0.1", "--json")
    assert json.loads(result.stderr)["error"]["code"] == "DEADLINE_EXCEEDED"


def test_text_streams_and_ctrl_c_is_quiet(scripted):
    scripted.messages = [piece("a")]
    scripted.hold = True
    with start(scripted.address, "generate", "Hi") as process:
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read().strip()) == (130, b"")
    assert scripted.hung_up.wait(PATIENCE)


def test_a_server_that_goes_away_is_one_line(scripted):
    scripted.messages = [piece("a")]
    scripted.hold = True
    with start(scripted.address, "generate", "Hi") as process:
        assert process.stdout.read(1) == b"a"
        scripted.stop()
        stdout, stderr = process.communicate(timeout=PATIENCE)
    assert (process.returncode, stdout, len(stderr.splitlines())) == (1, b"\n", 1), stderr


def test_a_closed_pipe_is_quiet(scripted):
    scripted.messages = [piece("a")]
    scripted.hold = True
    with start(scripted.address, "generate", "Hi") as process:
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (1, b"")


def test_another_package_adds_a_command_that_loads_only_when_used(scripted, tmp_path):
    (tmp_path / "extra.py").write_text(
        "import click\nprint('loaded')\nhello = click.command('hello')(lambda: print('hi'))"
    )
    metadata = tmp_path / "extra-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[pagewarden.commands]\nhello = extra:hello\n")
    env = {"PYTHONPATH": str(tmp_path)}
    assert run(scripted.address, "hello", env=env).stdout == "loaded\nhi\n"
    assert run(scripted.address, "health", env=env).stdout == "SERVING\n"


def test_retry_outlasts_refusals_until_the_timeout(scripted):
    scripted.error = status("STARTING")
    assert run(scripted.address, "generate", "Hi").returncode == len(scripted.requests) == 1
    with start(scripted.address, "generate", "Hi", "--retry", "--timeout=60") as process:
        wait_until(lambda: len(scripted.requests) > 2 or process.poll())
        scripted.error = None
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize("command", ["generate Hi", "chat", "batch in.jsonl out.jsonl"])
def test_affinity_reaches_a_fleet(scripted, other, command, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}')
    fleet = f"{scripted.address},{other.address}"
    run(fleet, *command.split(), "--affinity=é", stdin=b"Hi", cwd=tmp_path)
    (headers,) = scripted.headers + other.headers
    assert headers["pagewarden-affinity"] == hashlib.sha256("é".encode()).hexdigest()[:32]
