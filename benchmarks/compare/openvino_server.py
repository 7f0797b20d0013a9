"""OpenVINO GenAI's continuous batching, behind a loopback socket. It runs in OpenVINO's own Python.

A connection brings one request, as a line of JSON, and gets a line of token ids for each step.
Nothing is turned into text, which spares OpenVINO some work that the other servers do.
"""

import itertools
import json
import select
import socket
import sys
from typing import Any

CANNOT_LOAD = 3  # an exit status
BLOCK = 32  # tokens in a block of its cache, on a CPU


def serve(model: str, port: int, threads: int, step_tokens: int, blocks: int) -> None:
    # Imported late, because the benchmark's own Python reads the names above.
    import numpy as np
    import openvino  # type: ignore[import-not-found]
    import openvino_genai as genai  # type: ignore[import-not-found]

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = step_tokens
    scheduler.num_kv_blocks = blocks  # or it would stop to grow its cache while it is timed
    # Left alone, it caps its threads at one for each physical core.
    properties = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    try:
        pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
    except (RuntimeError, IndexError) as error:
        print(str(error).strip().splitlines()[-1], flush=True)
        sys.exit(CANNOT_LOAD)

    listener = socket.create_server(("127.0.0.1", port))
    streams: dict[socket.socket, Any] = {}
    numbers = itertools.count()
    while True:
        while select.select([listener], [], [], 0 if streams else None)[0]:
            connection, _ = listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection.makefile() as lines:
                request = json.loads(lines.readline() or "null")
            if request is None:  # it only asked whether anyone listens
                connection.close()
                continue
            number = next(numbers)
            prompt = openvino.Tensor(np.array([request.pop("prompt")], np.int64))
            settings = genai.GenerationConfig(ignore_eos=True, rng_seed=number, **request)
            streams[connection] = pipeline.add_request(number, prompt, settings)
        pipeline.step()
        for connection, handle in list(streams.items()):
            while handle.can_read():
                for output in handle.read().values():
                    connection.sendall(f"{output.generated_ids}\n".encode())
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                del streams[connection]
                connection.close()


if __name__ == "__main__":
    serve(sys.argv[1], *map(int, sys.argv[2:]))
