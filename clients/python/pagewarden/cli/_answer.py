"""Prints an answer as it comes."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import click

from pagewarden.cli._output import write, write_aside, write_json
from pagewarden.v1 import inference_pb2 as pb


def show_answer(
    messages: Iterable[pb.GenerateResponse], *, as_json: bool, headings: bool = False
) -> None:
    if as_json:
        for message in messages:
            write_json(message)
    else:
        _show(_choice_by_choice(messages), headings=headings)


def _choice_by_choice(messages: Iterable[pb.GenerateResponse]) -> Iterator[pb.GenerateResponse]:
    """Passes on the lowest unfinished choice as it comes, and holds the others back till then."""
    held: defaultdict[int, deque[pb.GenerateResponse]] = defaultdict(deque)
    current = 0
    for arrival in messages:
        held[arrival.index].append(arrival)
        while held[current]:
            message = held[current].popleft()
            yield message
            if message.finish_reason:
                current += 1


def _show(messages: Iterable[pb.GenerateResponse], *, headings: bool) -> None:
    shown = None  # the choice that is being printed
    mid_line = mid_reasoning = False
    try:
        for message in messages:
            if headings and message.index != shown:
                write(f"--- choice {message.index} ---\n")
            shown = message.index
            if message.reasoning:
                write_aside(message.reasoning)
                mid_reasoning = True
            if mid_reasoning and (message.text or message.tool_calls or message.finish_reason):
                write_aside("\n\n")
                mid_reasoning = False
            if message.text:
                write(message.text)
                mid_line = not message.text.endswith("\n")
            for piece in message.tool_calls:
                write("\n" * mid_line + f"{piece.name} " if piece.name else "")
                write(piece.arguments)
                mid_line = True
            if message.finish_reason:
                write("\n" if mid_line else "")
                mid_line = False
                if sys.stderr.isatty():
                    click.secho(_summary(message), dim=True, err=True)
    except Exception:
        write_aside("\n" if mid_reasoning else "")
        write("\n" if mid_line else "")  # so that the error gets a line of its own
        raise


def _summary(last: pb.GenerateResponse) -> str:
    match last.finish_reason, last.length_limit:
        case pb.FINISH_REASON_CANCELLED, _:
            ending = "cancelled"
        case pb.FINISH_REASON_TOOL_CALLS, _:
            ending = "called tools"
        case pb.FINISH_REASON_LENGTH, pb.LENGTH_LIMIT_CONTEXT_WINDOW:
            ending = "cut off by the context window"
        case pb.FINISH_REASON_LENGTH, pb.LENGTH_LIMIT_CACHE_CAPACITY:
            ending = "cut off by the size of the cache"
        case pb.FINISH_REASON_LENGTH, _:
            ending = "cut off by --max-tokens"
        case _:
            ending = "finished"
    usage = last.usage
    rolls = f"; rolls: {usage.rolls}" if usage.rolls else ""
    return (
        f"[{ending}; tokens: {usage.prompt_tokens} in ({usage.cached_tokens} cached), "
        f"{usage.completion_tokens} out{rolls}; seed {last.seed}]"
    )
