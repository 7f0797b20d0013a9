"""A grpc.aio server that does nothing but send one message a token. Argument: its address."""

import asyncio
import gc
import sys
import uuid
from itertools import cycle, islice
from typing import Any

import grpc

from benchmarks.streams.client import SERVICE
from benchmarks.streams.vocabulary import WORD_IDS, word
from pagewarden.v1 import inference_pb2 as pb

_WORDS = [(token, word(token)) for token in WORD_IDS]


async def generate(request: pb.GenerateRequest, context: Any) -> None:
    request_id = uuid.uuid4().hex
    for token, text in islice(cycle(_WORDS), request.max_tokens):
        response = pb.GenerateResponse(request_id=request_id, text=text, token_ids=[token])
        await context.write(response)


async def serve(address: str) -> None:
    handler: Any = grpc.unary_stream_rpc_method_handler(
        generate, pb.GenerateRequest.FromString, pb.GenerateResponse.SerializeToString
    )
    handlers = [grpc.method_handlers_generic_handler(SERVICE, {"Generate": handler})]
    server = grpc.aio.server(handlers=handlers)
    server.add_insecure_port(address)
    gc.freeze()  # as pagewarden does
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
