"""`pagewarden batch`, against a real server unless a test needs one that misbehaves."""

import json
import resource
import signal
from contextlib import contextmanager

import grpc
import pytest

from pagewarden.cli._batch.lines import Input, Line, parse
from pagewarden.cli._batch.output import Output
from pagewarden.cli._batch.records import Record
from tests.client.scripted import PATIENCE, piece, status
from tests.client.terminal import run, run_on_terminal, start
from tests.support.server import wait_until

ENDLESS = {"max_tokens": 1_000_000, "ignore_eos": True, "rolling": {"window": 32}}


def request(number, **fields):
    """Its prompt is one token, so a server's count of prompt tokens counts these."""
    options = {"max_tokens": 3, "ignore_eos": True, "sampling": {"seed": number}}
    return {"id": number, "prompt_ids": {"ids": [5]}, **options, **fields}


class Files:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.pending = folder / "out.jsonl.pending"
        self.command = ("batch", self.source, self.target)

    def write(self, lines):
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        self.source.write_text("".join(f"{text}\n" for text in texts))

    def records(self):
        return [json.loads(line) for line in self.target.read_text().splitlines()]

    def snapshot(self):
        return {
            path: path.read_bytes()
            for path in self.source.parent.rglob("*.json*")
            if path.is_file()
        }


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@contextmanager
def gate(server):
    """While it lasts, a line whose request_id is "gate" is refused as a duplicate."""
    with server.client.generate(prompt_ids=[5], request_id="gate", **ENDLESS) as stream:
        next(stream)
        yield


def admitted(server):
    return server.assert_idle().prompt_tokens


def test_answers_and_failures_in_order(server, files):
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    first = {"id": "é", "chat": chat, "max_tokens": 30, "n": 2, "sampling": {"seed": 1}}
    lines = [first, "", '{"prompt": ', request(4, max_tokens=0), {"prompt": "a" * (9 << 20)}]
    files.write([*lines, request(6, logprobs=1)])
    files.source.write_bytes(b"\xef\xbb\xbf" + files.source.read_bytes().replace(b"\n", b"\r\n"))

    result = run(server.address, *files.command, "--json")
    records = files.records()
    assert [
        (each["line"], each.get("id"), each.get("error", {}).get("reason")) for each in records
    ] == [
        (1, "é", None),
        (3, None, "INVALID_LINE"),
        (4, 4, "INVALID_REQUEST"),
        (5, None, "INVALID_REQUEST"),
        (6, 6, None),
    ]
    alone = server.client.complete(chat=chat["messages"], max_tokens=30, n=2, seed=1)
    assert [(each["text"], each["token_ids"]) for each in records[0]["choices"]] == [
        (each.text, each.token_ids) for each in alone.choices
    ]
    assert len(records[-1]["choices"][0]["logprobs"]) == 3
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["answered"], summary["left"]) == (3, 2, 0)
    assert summary["failures"] == {"INVALID_LINE": 1, "INVALID_REQUEST": 2}
    assert not files.pending.exists()


@pytest.mark.parametrize(
    ("stop", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_answers_ahead_of_their_turn_outlive_a_kill(server, files, stop, exit_status):
    files.write([request(1), request(2, request_id="gate"), *map(request, range(3, 13))])
    before = admitted(server)
    with gate(server), start(server.address, *files.command, "--concurrency=2") as process:
        last = files.pending / "12.json"
        wait_until(lambda: last.exists() and last.stat().st_size)
        process.send_signal(stop)
        stdout, stderr = process.communicate(timeout=PATIENCE)
    assert (process.returncode, len(files.records())) == (exit_status, 1)
    assert b"Traceback" not in stderr
    assert stop == signal.SIGKILL or b"1 are left" in stdout

    assert run(server.address, *files.command).returncode == 0
    assert [each["id"] for each in files.records()] == list(range(1, 13))
    assert admitted(server) - before == 12 + 1  # and the gate
    assert not files.pending.exists()


def test_kills_in_full_flow_lose_and_repeat_nothing(server, files):
    files.write(request(number, max_tokens=1 + number % 9) for number in range(300))
    seen = set()
    for size in (10_000, 30_000, 50_000):
        with start(server.address, *files.command) as process:
            wait_until(
                lambda size=size: files.target.exists() and files.target.stat().st_size > size
            )
            process.kill()
        for data in files.snapshot().values():
            seen |= {line for line in data.splitlines(True) if line.endswith(b"}]}\n")}

    assert run(server.address, *files.command).returncode == 0
    assert [each["id"] for each in files.records()] == list(range(300))
    # An answer that was computed again would have another request_id.
    assert seen <= set(files.target.read_bytes().splitlines(True))
    assert len(seen) > 50


def test_a_full_disk(server, files):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    files.write(map(request, range(20)))
    result = run(server.address, *files.command, preexec_fn=limit_files)
    assert (result.returncode, files.target.stat().st_size) == (1, 2000)
    assert result.stderr.endswith("out.jsonl: File too large.\n")
    whole = files.target.read_bytes().rpartition(b"\n")[0]

    assert run(server.address, *files.command).returncode == 0
    assert [each["id"] for each in files.records()] == list(range(20))
    assert files.target.read_bytes().startswith(whole)


def test_an_output_cut_at_any_byte_is_mended(files):
    files.write([request(1), request(2)])
    with Input(files.source) as lines:
        records = [Record.of(line, None, [piece("a", last=True)]) for line in lines]
        whole = b"".join(record.encode() for record in records)
        for length in range(len(whole) + 1):
            for padding in (b"", bytes(len(whole) - length)):
                files.target.write_bytes(whole[:length] + padding)
                with Output(files.target) as output:
                    kept = list(output.resume(lines))
                    assert len(kept) >= whole[:length].count(b"\n")
                    for line, record in zip(lines, records, strict=True):
                        if output.expect(line):
                            output.add(record)
                assert files.target.read_bytes() == whole


def test_the_stored_format_resumes(server, files):
    """These bytes are what the first release with `batch` leaves. They must always resume."""
    files.write(f'{{"prompt": "{text}", "max_tokens": 1}}' for text in "abcd")
    first = '{"line": 1, "digest": "8692c1441ddd20e6", "choices": [{"text": "one"}]}\n'
    third = '{"line": 3, "digest": "ac2d943d3806cec1", "choices": [{"text": "three"}]}\n'
    files.target.write_text(first + '{"line": 2, "dig')
    files.pending.mkdir()
    for name, text in {"1": first, "3": third, "4": '{"line": 4, '}.items():
        (files.pending / f"{name}.json").write_text(text)
    before = admitted(server)
    assert run(server.address, *files.command).returncode == 0
    assert files.target.read_text().splitlines(True)[::2] == [first, third]
    assert admitted(server) - before == len(
        server.client.tokenize("b") + server.client.tokenize("d")
    )
    assert not files.pending.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda files: files.write([request(9), request(2), request(3)]), "line 1 of the input"),
        (lambda files: files.write([request(1), request(2), request(9)]), "line 3 of the input"),
        (lambda files: files.write([request(1), request(2)]), "line 3 of the input"),
        (lambda files: files.target.write_text('{"prompt": "Hi"}\n'), "not a record"),
        (lambda files: files.target.write_text('{"line": 1, "text": "mine"}'), "last line"),
        (lambda files: files.target.unlink(), "delete the folder"),
        (
            lambda files: (files.target.unlink(), files.target.hardlink_to(files.source)),
            "same file",
        ),
        (lambda files: files.source.write_text("{}\n", encoding="utf-16"), "UTF-8"),
    ],
)
def test_files_that_do_not_belong_together_are_left_alone(dead_address, files, change, cause):
    files.write(map(request, (1, 2, 3)))
    with Input(files.source) as source, Output(files.target) as output:
        lines = list(source)
        for line in lines:
            output.expect(line)
        for line in lines[::2]:
            output.add(Record.of(line, None, [piece("a", last=True)]))
    change(files)
    before = files.snapshot()
    result = run(dead_address, *files.command)
    (line,) = result.stderr.splitlines()
    assert (result.returncode in (1, 2), cause in line) == (True, True), line
    assert files.snapshot() == before


def test_a_second_run_is_refused_and_a_changed_input_stops_the_first(server, files):
    files.write([request(1, request_id="gate"), request(2)])
    with gate(server):
        process = start(server.address, *files.command, "--concurrency=1")
        assert b"0 of 2 done" in process.stderr.readline()
        second = run(server.address, *files.command)
        files.write([request(1, request_id="gate"), request(3), request(4)])
    assert (second.returncode, "Another run" in second.stderr) == (1, True)
    _, stderr = process.communicate(timeout=PATIENCE)
    assert (process.returncode, b"changed while" in stderr) == (1, True)
    assert [each["id"] for each in files.records()] == [1]


def test_failed_lines_are_mended_and_run_again(server, files):
    cancelled = request(4, request_id="doomed", **ENDLESS)
    files.write(["nonsense", request(2), request(3, n=0), cancelled, request(5)])
    with start(server.address, *files.command) as process:
        wait_until(lambda: server.client.cancel("doomed").found)
        stdout, _ = process.communicate(timeout=PATIENCE)
    assert b"1 REQUEST_CANCELLED, first on line 4" in stdout
    old = files.records()
    reuse = f"--reuse={files.target.rename(files.target.with_name('old.jsonl'))}"

    files.write([request(3), request(4), request(5)])
    result = run(server.address, *files.command, reuse)
    assert (result.returncode, "line 2" in result.stderr, files.target.exists()) == (1, True, False)

    files.write([request(2), request(3), request(4), request(5)])
    before = admitted(server)
    assert run(server.address, *files.command, reuse).returncode == 0
    new = files.records()
    assert [(each["line"], each["id"]) for each in new] == [(1, 2), (2, 3), (3, 4), (4, 5)]
    assert (new[0]["choices"], new[3]["choices"]) == (old[1]["choices"], old[4]["choices"])
    assert admitted(server) - before == 2


def test_a_busy_server_is_waited_for(server, files):
    whole_pool = {
        "n": 8,
        "max_tokens": 500,
        "stop_token_ids": list(range(200)),
        "ignore_eos": False,
    }
    files.write(request(number, max_queue_time="0s", **whole_pool) for number in range(6))
    result = run(server.address, *files.command, "--timeout=0.05")
    assert result.returncode == 0, result.stdout
    assert len(files.records()) == 6


def test_no_server_is_not_the_fault_of_any_line(dead_address, files):
    files.write(map(request, range(40)))
    result = run(dead_address, *files.command, "--timeout=0.1")
    assert (result.returncode, files.records()) == (1, [])
    assert "40 are left" in result.stdout
    assert "UNAVAILABLE" in result.stderr.splitlines()[-1]


def test_a_server_that_dies_in_mid_answer_and_comes_back(launch, files):
    files.write([request(1, **ENDLESS | {"max_tokens": 600}), request(2)])
    first = launch(cache_pages=16).ready()
    with start(first.address, *files.command) as process:
        wait_until(lambda: first.client.cache_stats().completion_tokens > 3)
        first.process.kill()
        first.process.wait()
        launch(cache_pages=16, listen=first.address)
        assert process.wait(PATIENCE * 2) == 0
    assert [len(each["choices"][0]["token_ids"]) for each in files.records()] == [600, 3]


def test_an_answer_that_always_breaks_off_is_a_failure(scripted, files):
    scripted.messages, scripted.error = (
        [piece("a")],
        status("SLOW_CONSUMER", grpc.StatusCode.ABORTED),
    )
    files.write([request(1)])
    result = run(scripted.address, *files.command, "--timeout=0.01", "--priority=-3")
    assert (result.returncode, files.records()[0]["error"]["reason"]) == (3, "ANSWER_BROKEN")
    assert [each.priority for each in scripted.requests] == [-3] * 5


def test_a_lines_own_priority_stands_even_if_it_is_zero(scripted, files):
    scripted.messages = [piece("a", last=True)]
    files.write([request(0), *(request(n, priority=p) for n, p in [(1, None), (2, 0), (3, 2)])])
    assert run(scripted.address, *files.command, "--priority=5").returncode == 0
    sent = {each.sampling.seed: each.priority for each in scripted.requests}
    assert sent == {0: 5, 1: 5, 2: 0, 3: 2}


def test_progress_on_a_terminal_and_a_harmless_summary(scripted, files):
    scripted.error = status("INTERNAL", grpc.StatusCode.INTERNAL, message="\x1b]0;title\x07")
    files.write([request(1)])
    shown = run_on_terminal(scripted.address, *files.command, env={"TERM": "xterm"})
    assert "of 1 done" in shown
    assert r"1 INTERNAL, first on line 1: \x1b]0;title\x07" in shown


def test_pieces_of_calls_are_joined():
    calls = [{"id": "c", "name": "f", "arguments": '{"a"'}, {"arguments": ": 1}"}]
    messages = [piece("", tool_calls=[call], reasoning="hm") for call in calls]
    (choice,) = Record.of(Line(1, "{}"), None, messages).fields["choices"]
    assert choice["tool_calls"] == [{"index": 0, "id": "c", "name": "f", "arguments": '{"a": 1}'}]
    assert choice["reasoning"] == "hmhm"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"Hello"', "one JSON object"),
        ('{"prompt": "a"} {"prompt": "b"}', "column 17"),
        ('{"prompt": "caf\udce9"}', "UTF-8"),
        (r'{"prompt": "\ud800"}', "surrogate"),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"promt": "a"}', "promt"),
        ('{"prompt": "a", "temperature": 0}', '"sampling"'),
        ('{"messages": []}', '"chat"'),
        ('{"prompt": "a", "sampling": {"top_p": NaN}}', "NaN"),
        ('{"prompt": "a", "max_tokens": 1e999}', "max_tokens"),
        ('{"chat": {"tool_choice": 1e999}}', "too large"),
        (r'{"chat": {"\ud800": 1}}', "Unicode"),
        ('{"prompt_ids": [5]}', '"ids"'),
        ('{"prompt": "a", "sampling": 5}', "sampling"),
        ('{"prompt": "a", "chat": {}}', "multiple"),
        ('{"prompt": "a", "id": 1.5}', "id must"),
        ('{"prompt": "a", "affinity": 1}', "affinity must"),
        (r'{"prompt": "a", "affinity": "\ud800"}', "affinity must"),
        pytest.param("[" * 100_000, "deeply", id="deep"),
    ],
)
def test_a_bad_line_names_its_cause(text, cause):
    error = parse(Line(1, text)).request
    assert (error.reason, cause in error.message) == ("INVALID_LINE", True), error.message
