"""The ways to cut a prompt down to a number of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from pagewarden_service.text.conversation import Conversation, Message

Messages = tuple[Message, ...]
Encode = Callable[[Conversation], Sequence[int]]

_INSTRUCTING_ROLES = ("system", "developer")


def keep_end(ids: Sequence[int], room: int, bos_id: int | None) -> Sequence[int]:
    return [ids[0], *ids[1 - room :]] if ids[0] == bos_id and room > 1 else ids[-room:]


def turn_starts(messages: Messages) -> list[int]:
    """Where the user's messages are, but for any that stands between a call and its result."""
    starts: list[int] = []
    called_at: dict[str, int] = {}  # by id; a result with no known id answers the latest call
    latest = len(messages)
    for index, message in enumerate(messages):
        if message.role == "user":
            starts.append(index)
        elif message.role == "tool" or message.tool_call_id:
            del starts[bisect_left(starts, called_at.get(message.tool_call_id, latest)) :]
        for call in message.tool_calls:
            called_at[call.id] = latest = index
    return starts


def stepped_room(chat: Conversation, length: int, room: int, encode: Encode) -> int:
    """A smaller room, which leaves a chat of `length` tokens the same first turn as it grows.

    The tokens to drop are rounded up to whole steps. That counts from the chat's start, which no
    later turn changes, so the server need remember nothing. A step of two thirds keeps one third,
    and so computes half a token again for each new one.
    """
    bare = (*chat.messages[: _opening(chat.messages)], Message("user", "?"))
    for_turns = room - len(encode(replace(chat, messages=bare, continue_last=False)))
    step = max(2 * for_turns // 3, 1)
    return room - (room - length) % step


def drop_oldest_turns(chat: Conversation, room: int, encode: Encode) -> Sequence[int]:
    """Keeps the opening system messages and as many last turns as fit, but at least one.

    A turn is a user's message and the replies to it, so the roles still alternate as templates
    demand. The whole chat is known not to fit.
    """
    messages, opening = chat.messages, _opening(chat.messages)
    starts = turn_starts(messages) or [opening]

    def with_last(turns: int) -> Sequence[int]:
        return encode(replace(chat, messages=messages[:opening] + messages[starts[-turns] :]))

    def overflows(turns: int) -> bool:
        return len(with_last(turns)) > room

    # Doubling first keeps the search among texts of about the window's size.
    fitting = 1
    while 2 * fitting <= len(starts) and not overflows(2 * fitting):
        fitting *= 2
    more = range(fitting + 1, min(2 * fitting, len(starts) + 1))
    return with_last(fitting + bisect_left(more, True, key=overflows))


def _opening(messages: Messages) -> int:
    """How many system messages come first."""
    others = (index for index, each in enumerate(messages) if each.role not in _INSTRUCTING_ROLES)
    return next(others, len(messages))
