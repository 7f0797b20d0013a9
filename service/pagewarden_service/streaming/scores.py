"""Turns the log-probabilities of a request's continuations into the reply to Score."""

import math

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Request


def score_response(request: Request) -> pb.ScoreResponse:
    response = pb.ScoreResponse()
    for choice in request.choices:
        likeliest = [entry.top_ids[0] for entry in choice.logprobs]
        response.scores.add(
            logprob=math.fsum(entry.logprob for entry in choice.logprobs),
            token_count=len(choice.output),
            is_greedy=likeliest == choice.output,
        )
        response.usage.completion_tokens += len(choice.output)
    return response
