"""The fixed limits."""

# On one request. Each is checked before any costly work, and is in ModelInfo.
MAX_REQUEST_BYTES = 8 * 2**20
MAX_RESPONSE_BYTES = 2**20
MAX_REPLY_BYTES = 16 * 2**20  # of a unary RPC: all that our clients receive
MAX_REQUEST_ID_BYTES = 128
MAX_TENANT_BYTES = 128
MAX_ADAPTER_BYTES = 128
MAX_LISTED_REQUESTS = 1000
MAX_PROMPT_BYTES = 2 * 2**20
MAX_PROMPT_IDS = 2**20
MAX_DETOKENIZE_IDS = 2**18
MAX_CHAT_MESSAGES = 4096
MAX_ROLE_BYTES = 64
MAX_TOOLS = 128
MAX_TOOL_NAME_BYTES = 128
MAX_TOOLS_BYTES = 2**18
MAX_TOOL_CALLS = 4096
MAX_CHOICES = 16
MAX_CONTINUATIONS = 256
MAX_LOGPROBS = 20
# The pool does not bound a rolling answer, so these bound the memory that it takes.
MAX_ROLLING_TOKENS = 2**20
MAX_ROLLING_LOGPROBS = 2**18
MAX_STOP_STRINGS = 64
MAX_STOP_BYTES = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIAS_ENTRIES = 4096
MAX_CACHE_SALT_BYTES = 256
MAX_QUEUE_SECONDS = 3600
MAX_CONSTRAINT_BYTES = 2**18
MAX_CHOICE_OPTIONS = 4096
MAX_SCHEMA_DEPTH = 64
MAX_COMPILE_SECONDS = 0.5  # of CPU time, which the worker spends again, beside its steps

# On what requests hold or wait for outside the ledger. docs/promises.md explains each.
MAX_CONNECTIONS = 4096
SPARE_DESCRIPTORS = 64  # kept from connections, so that a worker or a checker can be started
HANDSHAKE_SECONDS = 20
STREAM_WINDOW_BYTES = 64 * 1024  # what a client may send of a request before its turn
MAX_PENDING_CALLS = 16_384  # in gRPC, before the event loop sees them
SPARE_CALLS = 4096  # open calls of one RPC, beyond --max-running and --max-queue
# Past that bound, a tenant with this few open calls is still let in, up to so many more in all.
FEW_CALLS, CALLS_KEPT_FOR_OTHERS = 64, 1024
MAX_REFLECTIONS = 128
MAX_PROBE_BYTES = 4096  # a request for health or reflection
MAX_UPLOADS = 32
MAX_HEALTH_UPLOADS = 4
WAITING_PER_UPLOAD = 64
UNPARSED_BYTES_PER_UPLOAD = 2 * 2**20
MAX_UPLOAD_SECONDS = 60
CONTESTED_UPLOAD_SECONDS = 2
LARGE_TEXT_BYTES = 64 * 1024
LARGE_LANE_BYTES = 16 * 2**20
MIN_LANE_SECONDS = 2  # or a max_queue_time of 0 would refuse any two requests that came together
SCREENED_BYTES = 1024  # a larger request is not tokenized if it could neither start nor wait
# A tenant's refusals beyond these are held back.
REFUSAL_BURST, REFUSALS_PER_SECOND, REFUSALS_PER_ANSWER = 200, 20, 3
MAX_REFUSAL_HOLD_SECONDS = 1.0
UNREAD_REPLY_BYTES = 64 * 2**20
LATE_ANSWER_BYTES = 64 * 2**20
MAX_STALLED_STREAMS = 128
STALLED_STREAM_SECONDS = 300
