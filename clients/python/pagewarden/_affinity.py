"""Brings a conversation back to the replica that has its prefix cached."""

import hashlib
import os

from pagewarden.v1 import inference_pb2 as pb

HEADER = "pagewarden-affinity"
# The most points that gRPC allows, for an even load. The Go client must have the same.
RING = {"ring_hash_experimental": {"minRingSize": 4096, "requestHashHeader": HEADER}}
QUEUE_SECONDS = 1  # the longest that a request waits for its preferred replica
OFFERS = 4  # how many replicas are then asked to run it at once, before it waits anywhere else

# Without it, grpcio before 1.86 ignores requestHashHeader, and fails every call on the ring.
os.environ.setdefault("GRPC_EXPERIMENTAL_RING_HASH_SET_REQUEST_HASH_KEY", "true")


def digest(given: str | None, chat: pb.Chat) -> str:
    """The header's value, or "" for none. The Go client makes the same one."""
    text = _opening(chat) if given is None else given
    return text and hashlib.sha256(text.encode()).hexdigest()[:32]


def _opening(chat: pb.Chat) -> str:
    """What every turn of a chat has in common."""
    parts = []
    for message in chat.messages:
        parts.append(f"{message.role}\0{message.content}\0")
        if message.role == "user":
            break
    return "".join(parts)
