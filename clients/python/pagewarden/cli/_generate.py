"""The `generate` command."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import click

from pagewarden._client import Client
from pagewarden.cli._options import client_options
from pagewarden.cli._output import write, write_json
from pagewarden.v1 import inference_pb2 as pb

_MAX_STDIN_MIB = 64  # far above any server's limit; it only stops an endless input


def _parse_ids(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[int] | None:
    if text is None:
        return None
    try:
        return [int(token) for token in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("expected token ids, such as 1,504,28.") from None


def _parse_biases(
    context: click.Context, option: click.Parameter, entries: tuple[str, ...]
) -> dict[int, float] | None:
    try:
        pairs = (entry.split("=") for entry in entries)
        return {int(token): float(bias) for token, bias in pairs} or None
    except ValueError:
        raise click.BadParameter("expected ID=BIAS, such as 504=-100.") from None


@click.command()
@click.argument("prompt", required=False)
@click.option("--system", help="A system message, sent before PROMPT.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, with no chat template.")
@click.option("--prompt-ids", metavar="IDS", callback=_parse_ids, help="Token ids, for PROMPT.")
@click.option("--max-tokens", type=int, help="The most tokens for each choice.")
@click.option("-n", "--n", type=int, help="The number of choices.")
@click.option("--temperature", type=float, help="Divides the logits; 0 is greedy.")
@click.option("--top-p", type=float, help="Keep the likeliest tokens up to this probability.")
@click.option("--top-k", type=int, help="Keep this many of the likeliest tokens; 0 is off.")
@click.option("--min-p", type=float, help="Drop tokens below this fraction of the best.")
@click.option("--repetition-penalty", type=float, help="Scale down tokens seen so far; 1 is off.")
@click.option("--presence-penalty", type=float, help="Subtracted from tokens already generated.")
@click.option("--frequency-penalty", type=float, help="The same, once for each time.")
@click.option("--seed", type=int, help="Replay an answer.")
@click.option(
    "--logit-bias",
    metavar="ID=BIAS",
    multiple=True,
    callback=_parse_biases,
    help="Add to a token's logit. Repeatable.",
)
@click.option("--stop", multiple=True, help="End at this text. Repeatable.")
@click.option("--stop-token-ids", metavar="IDS", callback=_parse_ids, help="End at these tokens.")
@click.option("--ignore-eos", is_flag=True, help="Carry on past end-of-sequence tokens.")
@click.option("--min-tokens", type=int, help="Tokens to generate before any stop applies.")
@click.option("--guidance-scale", type=float, help="How hard to steer from the negative prompt.")
@click.option("--negative-prompt", help="What to steer away from; sent the way PROMPT is.")
@click.option("--negative-ids", metavar="IDS", callback=_parse_ids, help="The same, as token ids.")
@click.option("--logprobs", type=int, help="With --json: log-probabilities, and N alternatives.")
@click.option(
    "--max-queue-time", metavar="SECONDS", type=float, help="The longest wait for pages; 0 is none."
)
@click.option("--cache-salt", help="Share cached pages only with requests that have this salt.")
@click.option("--priority", type=int, help="Among waiting requests, higher starts first.")
@click.option("--request-id", help="The handle for `pagewarden cancel`.")
@client_options(default_timeout=None)
def generate(
    client: Client,
    prompt: str | None,
    system: str | None,
    raw: bool,
    negative_prompt: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Stream the model's answer to PROMPT, or to stdin if PROMPT is "-".

    PROMPT is sent as a chat's user message, unless --raw is given. Options that are left out take
    the server's defaults.
    """
    if (prompt is None) == (options["prompt_ids"] is None):
        raise click.UsageError("Give either PROMPT or --prompt-ids.")
    as_chat = prompt is not None and not raw
    if system is not None and not as_chat:
        raise click.UsageError("--system needs a chat, so it cannot go with --raw or --prompt-ids.")
    if negative_prompt is not None and options["negative_ids"] is not None:
        raise click.UsageError("Give --negative-prompt or --negative-ids, not both.")
    if options["logprobs"] is not None and not as_json:
        raise click.UsageError("--logprobs needs --json, which is the only output that shows them.")

    if prompt == "-":
        prompt = _read_stdin()
    if as_chat:
        options.update(chat=_chat(system, prompt), negative_chat=_chat(system, negative_prompt))
    else:
        options.update(prompt=prompt, negative_prompt=negative_prompt)

    with client.generate(**options) as stream:
        if as_json:
            for message in stream:
                write_json(message)
        else:
            _show(_choice_by_choice(stream), headings=(options["n"] or 1) > 1)


def _read_stdin() -> str:
    limit = _MAX_STDIN_MIB << 20
    data = sys.stdin.buffer.read(limit + 1)
    if len(data) > limit:
        raise click.ClickException(f"The prompt on stdin is over {_MAX_STDIN_MIB} MiB.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise click.ClickException("The prompt on stdin is not UTF-8 text.") from None


def _chat(system: str | None, user: str | None) -> list[dict[str, str]] | None:
    if user is None:
        return None
    turns = {"system": system, "user": user}
    return [{"role": role, "content": text} for role, text in turns.items() if text is not None]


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
    mid_line = False
    try:
        for message in messages:
            if headings and message.index != shown:
                write(f"--- choice {message.index} ---\n")
            shown = message.index
            if message.text:
                write(message.text)
                mid_line = not message.text.endswith("\n")
            if message.finish_reason:
                write("\n" if mid_line else "")
                mid_line = False
                if sys.stderr.isatty():
                    click.secho(_summary(message), dim=True, err=True)
    except Exception:
        write("\n" if mid_line else "")  # so that the error gets a line of its own
        raise


def _summary(last: pb.GenerateResponse) -> str:
    match last.finish_reason, last.length_limit:
        case pb.FINISH_REASON_CANCELLED, _:
            ending = "cancelled"
        case pb.FINISH_REASON_LENGTH, pb.LENGTH_LIMIT_CONTEXT_WINDOW:
            ending = "cut off by the context window"
        case pb.FINISH_REASON_LENGTH, pb.LENGTH_LIMIT_CACHE_CAPACITY:
            ending = "cut off by the size of the cache"
        case pb.FINISH_REASON_LENGTH, _:
            ending = "cut off by --max-tokens"
        case _:
            ending = "finished"
    usage = last.usage
    return (
        f"[{ending}; tokens: {usage.prompt_tokens} in ({usage.cached_tokens} cached), "
        f"{usage.completion_tokens} out; seed {last.seed}]"
    )
