"""The two ways to cut a prompt down to a number of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from pagewarden_service.text.conversation import Message

Messages = tuple[Message, ...]

_INSTRUCTING_ROLES = ("system", "developer")


def keep_end(ids: Sequence[int], room: int, bos_id: int | None) -> Sequence[int]:
    return [ids[0], *ids[1 - room :]] if ids[0] == bos_id and room > 1 else ids[-room:]


def count_turns(messages: Messages) -> int:
    return sum(message.role == "user" for message in messages)


def drop_oldest_turns(
    messages: Messages, room: int, encode: Callable[[Messages], Sequence[int]]
) -> Sequence[int]:
    """Keeps the opening system messages and as many last turns as fit, but at least one.

    A turn is a user's message and the replies to it, so the roles still alternate as templates
    demand. The whole chat is known not to fit.
    """
    roles = [message.role for message in messages]
    opening = next(
        (index for index, role in enumerate(roles) if role not in _INSTRUCTING_ROLES), len(roles)
    )
    starts = [index for index, role in enumerate(roles) if role == "user"] or [opening]

    def with_last(turns: int) -> Sequence[int]:
        return encode(messages[:opening] + messages[starts[-turns] :])

    def overflows(turns: int) -> bool:
        return len(with_last(turns)) > room

    # Doubling first keeps the search among texts of about the window's size.
    fitting = 1
    while 2 * fitting <= len(starts) and not overflows(2 * fitting):
        fitting *= 2
    more = range(fitting + 1, min(2 * fitting, len(starts) + 1))
    return with_last(fitting + bisect_left(more, True, key=overflows))
