"""The flags that describe a request, for `generate`, `quote`, `chat` and `score`."""

import json
import sys
from pathlib import Path
from typing import Any, BinaryIO

import click

from pagewarden._request import ChatOptions, generate_request
from pagewarden.cli._options import stacked
from pagewarden.errors import InvalidRequestError

MAX_STDIN_MIB = 64  # far above any server's limit; it only stops an endless input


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


def _text_or_file(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text is None or not text.startswith("@"):
        return text
    try:
        with Path(text[1:]).open("rb") as file:
            return read_text(file, "The file")
    except OSError as error:
        raise click.BadParameter(f"{error.strerror}.") from None


def _parse_tools(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if (source := _text_or_file(context, option, text)) is None:
        return None
    try:
        tools = json.loads(source)
        generate_request(None, {"chat": [], "tools": tools})
    except (ValueError, TypeError, RecursionError, InvalidRequestError):
        raise click.BadParameter(
            "expected a JSON list of {name, description, parameters}."
        ) from None
    return tools


def turn_keywords(
    rolling: bool, window: int | None, keep_tokens: int | None, **options: Any
) -> dict[str, Any]:
    """Turns the values of `turn_flags` into the client's keywords."""
    if sum(options[name] is not None for name in ("json_schema", "regex", "grammar", "choice")) > 1:
        raise click.UsageError("Give only one of --json-schema, --regex, --grammar and --choice.")
    if rolling or window is not None or keep_tokens is not None:
        options["rolling"] = {"window": window, "keep_tokens": keep_tokens}
    return options


system_flag = click.option("--system", help="A system message, sent first.")
adapter_flag = click.option("--adapter", metavar="NAME", help="One of the server's LoRA adapters.")

queue_flags = stacked(
    click.option(
        "--max-queue-time",
        metavar="SECONDS",
        type=float,
        help="The longest wait for pages; 0 is none.",
    ),
    click.option("--priority", type=int, help="Among waiting requests, higher starts first."),
    click.option("--cache-salt", help="Share cached pages only with requests that have this salt."),
    click.option(
        "--affinity", metavar="TEXT", help='Equal values prefer the same replica; "" is none.'
    ),
)

# Those that also make sense for every turn of a conversation.
turn_flags = stacked(
    system_flag,
    adapter_flag,
    click.option("--max-tokens", type=int, help="The most tokens for each choice."),
    click.option("--temperature", type=float, help="Divides the logits; 0 is greedy."),
    click.option("--top-p", type=float, help="Keep the likeliest tokens up to this probability."),
    click.option("--top-k", type=int, help="Keep this many of the likeliest tokens; 0 is off."),
    click.option("--min-p", type=float, help="Drop tokens below this fraction of the best."),
    click.option(
        "--repetition-penalty", type=float, help="Scale down tokens seen so far; 1 is off."
    ),
    click.option(
        "--presence-penalty", type=float, help="Subtracted from tokens already generated."
    ),
    click.option("--frequency-penalty", type=float, help="The same, once for each time."),
    click.option("--seed", type=int, help="Replay an answer."),
    click.option(
        "--logit-bias",
        metavar="ID=BIAS",
        multiple=True,
        callback=_parse_biases,
        help="Add to a token's logit. Repeatable.",
    ),
    click.option("--stop", multiple=True, help="End at this text. Repeatable."),
    click.option(
        "--stop-token-ids", metavar="IDS", callback=_parse_ids, help="End at these tokens."
    ),
    click.option("--ignore-eos", is_flag=True, help="Carry on past end-of-sequence tokens."),
    click.option("--min-tokens", type=int, help="Tokens to generate before any stop applies."),
    queue_flags,
    click.option(
        "--json-schema", metavar="JSON|@FILE", callback=_text_or_file, help="Answer in this schema."
    ),
    click.option("--regex", help="Answer with a match of this pattern."),
    click.option(
        "--grammar", metavar="LARK|@FILE", callback=_text_or_file, help="Answer in this grammar."
    ),
    click.option(
        "--choice",
        multiple=True,
        callback=lambda context, option, texts: texts or None,
        help="Answer with one of these texts. Repeatable.",
    ),
    click.option(
        "--truncation",
        type=click.Choice(["keep-end", "drop-oldest-turns", "drop-oldest-turns-in-steps"]),
        callback=lambda context, option, name: name and name.replace("-", "_"),
        help="Cut a prompt that is too long.",
    ),
    click.option("--rolling", is_flag=True, help="Go on past the window, up to --max-tokens."),
    click.option("--window", type=int, help="Roll at this many tokens. Implies --rolling."),
    click.option(
        "--keep-tokens", type=int, help="The first tokens, which stay. Implies --rolling."
    ),
    click.option(
        "--thinking/--no-thinking", default=None, help="The template's switch for reasoning."
    ),
    click.option("--split-reasoning", is_flag=True, default=None, help="Send reasoning to stderr."),
    click.option("--max-reasoning-tokens", type=int, help="Close the reasoning after so many."),
    click.option(
        "--template-variables",
        metavar="JSON|@FILE",
        callback=_text_or_file,
        help="For the chat template.",
    ),
)

input_flags = stacked(
    click.argument("prompt", required=False),
    click.option("--raw", is_flag=True, help="Continue PROMPT as it is, with no chat template."),
    click.option("--prompt-ids", metavar="IDS", callback=_parse_ids, help="Token ids, for PROMPT."),
)

request_flags = stacked(
    input_flags,
    turn_flags,
    click.option(
        "--tools", metavar="JSON|@FILE", callback=_parse_tools, help="A list of tools to offer."
    ),
    click.option(
        "--tool-choice",
        type=click.Choice(["auto", "none", "required"]),
        help="Whether to call one.",
    ),
    click.option("--tool-name", help="Call this tool."),
    click.option("--max-tool-calls", type=int, help="Call at most so many."),
    click.option(
        "--continue", "begun", metavar="TEXT", help="Go on with an answer that begins so."
    ),
    click.option("-n", "--n", type=int, help="The number of choices."),
    click.option(
        "--guidance-scale", type=float, help="How hard to steer from the negative prompt."
    ),
    click.option("--negative-prompt", help="What to steer away from; sent the way PROMPT is."),
    click.option(
        "--negative-ids", metavar="IDS", callback=_parse_ids, help="The same, as token ids."
    ),
    click.option(
        "--logprobs", type=int, help="With --json: log-probabilities, and N alternatives."
    ),
    click.option(
        "--prompt-logprobs", is_flag=True, help="With --json: the prompt's log-probabilities."
    ),
    click.option("--request-id", help="The handle for `pagewarden cancel`."),
)


def request_keywords(negative_prompt: str | None, **flags: Any) -> dict[str, Any]:
    """Turns the values of `request_flags` into the client's keywords."""
    if negative_prompt is not None and flags["negative_ids"] is not None:
        raise click.UsageError("Give --negative-prompt or --negative-ids, not both.")
    options = input_keywords(**turn_keywords(**flags))
    if "chat" in options:
        return options | {"negative_chat": _chat(flags["system"], negative_prompt)}
    return options | {"negative_prompt": negative_prompt}


def input_keywords(
    prompt: str | None, system: str | None, raw: bool, begun: str | None = None, **options: Any
) -> dict[str, Any]:
    """Makes a prompt or a chat of `input_flags` and --system, and passes the other values on."""
    if (prompt is None) == (options["prompt_ids"] is None):
        raise click.UsageError("Give either PROMPT or --prompt-ids.")
    as_chat = prompt is not None and not raw
    of_chats = {name: options.get(name) for name in sorted(ChatOptions.__optional_keys__)}
    for name, value in ({"system": system, "continue": begun} | of_chats).items():
        if value is not None and not as_chat:
            flag = "--" + name.replace("_", "-")
            raise click.UsageError(
                f"{flag} needs a chat, so it cannot go with --raw or --prompt-ids."
            )
    if prompt == "-":
        prompt = read_text(sys.stdin.buffer, "The prompt on stdin")
    if as_chat:
        options["chat"] = _chat(system, prompt)
        if begun is not None:
            options["chat"].append({"role": "assistant", "content": begun})
            options["continue_last"] = True
    else:
        options["prompt"] = prompt

    return options


def read_text(source: BinaryIO, what: str) -> str:
    limit = MAX_STDIN_MIB << 20
    data = source.read(limit + 1)
    if len(data) > limit:
        raise click.ClickException(f"{what} is over {MAX_STDIN_MIB} MiB.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise click.ClickException(f"{what} is not UTF-8 text.") from None


def _chat(system: str | None, user: str | None) -> list[dict[str, str]] | None:
    if user is None:
        return None
    turns = {"system": system, "user": user}
    return [{"role": role, "content": text} for role, text in turns.items() if text is not None]
