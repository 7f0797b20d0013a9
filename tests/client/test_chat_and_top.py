import os
import pty
import signal

import pytest

from pagewarden.cli._top_view import bar_cells
from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import PATIENCE, piece
from tests.client.terminal import run, run_on_terminal, start


def conversations(server):
    return [[turn.content for turn in request.chat.messages] for request in server.requests]


def test_a_piped_chat_remembers_until_cleared(scripted):
    scripted.messages = [piece("a"), piece("b", last=True)]
    turns = "one\r\n\r\ntwo\n/clear\nthree".encode("utf-8-sig")
    result = run(scripted.address, "chat", "--system=S", stdin=turns)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ab\n" * 3, "")
    assert conversations(scripted) == [["S", "one"], ["S", "one", "ab", "two"], ["S", "three"]]


def test_ctrl_c_stops_an_answer_and_ctrl_d_leaves(scripted):
    scripted.messages, scripted.hold = [piece("a")], True
    keyboard, device = pty.openpty()
    with start(scripted.address, "chat", stdin=device) as process:
        os.write(keyboard, b"one\n")
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        assert scripted.hung_up.wait(PATIENCE)
        os.write(keyboard, b"two\n\x04")
        assert process.wait(PATIENCE) == 0
    os.close(keyboard)
    os.close(device)
    assert conversations(scripted) == [["one"], ["one", "a", "two"]]


@pytest.mark.parametrize(
    ("used", "reserved", "cached", "cells"),
    [(0, 0, 0, [0, 0, 0, 10]), (20, 30, 10, [2, 3, 1, 4]), (20, 60, 70, [2, 6, 2, 0])],
)
def test_reservations_cover_free_pages_before_cached_ones(used, reserved, cached, cells):
    ledger = pb.CacheStatsResponse(
        total_pages=100, used_pages=used, reserved_pages=reserved, cached_pages=cached
    )
    assert bar_cells(ledger, 10) == cells


def test_top_shows_the_living_and_the_dead(scripted, dead_address):
    scripted.ledger = pb.CacheStatsResponse(
        replica_id="\x1b[2J[bold]x", queued_requests=3, prompt_tokens=8, cached_tokens=2
    )
    servers = [f"--server={scripted.address}", f"--server={dead_address}"]
    shown = run_on_terminal(dead_address, "top", *servers, "--count=2", "--interval=0.01")
    for expected in (r"\x1b[2J[bold]x", "queued 3", "hit rate 25%", "0 tokens/s", "UNAVAILABLE"):
        assert expected in shown


@pytest.mark.parametrize(("command", "shown"), [("top --count=1", 10), ("stats", 20)])
def test_a_thousand_tenants_fit_the_screen(scripted, command, shown):
    tenants = [{"tenant": f"team-{number}", "pages": 1, "max_pages": 50} for number in range(999)]
    busiest = {"tenant": "\x1b[2J[bold]" + "x" * 100, "pages": 40, "max_pages": 1000}
    scripted.ledger = pb.CacheStatsResponse(tenants=[*tenants, busiest])
    lines = run(scripted.address, *command.split(), env={"LINES": "24"}).stdout.strip().splitlines()
    heading, first, *_, rest = lines[-shown - 2 :]
    assert heading.split()[0] == "tenant"
    assert first.split()[:5] == [r"\x1b[2J[bol..xxxxxxxxxxx", "0", "40", "of", "1,000"]
    assert rest.split()[:4] == ["and", str(1000 - shown), "more", str(1000 - shown)]
    assert max(map(len, lines)) <= 80
