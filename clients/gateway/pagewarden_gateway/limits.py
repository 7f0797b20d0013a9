"""The fixed limits. Those on what a request says are the server's."""

MAX_HEADER_BYTES = 64 * 1024
MAX_BODY_BYTES = 8 * 2**20
SMALL_BODY_BYTES = 64 * 1024  # always let in, so that large ones cannot crowd them out
ALL_BODIES_BYTES = 256 * 2**20
BODY_SECONDS = 60
IDLE_SECONDS = 75  # above the 60 of common balancers, so that they are the ones to close
SPARE_CONNECTIONS = 128  # beyond --max-connections, to be told so
MAX_PROMPTS = 128
MAX_HELD_LOGPROBS = 2**21  # in a reply that is not streamed; each takes hundreds of bytes
MAX_LIST_ITEMS = 4096  # messages, parts, tools and the like
