"""Checks what can be told of a constraint without compiling it."""

from collections.abc import Sequence

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_service import limits
from pagewarden_service.constraints.compiler import Constraint
from pagewarden_service.intake.checks import Checks


def validate_constraint(check: Checks, request: pb.GenerateRequest) -> Constraint | None:
    if not request.HasField("constraint"):
        return None
    # Each would end an answer, or keep it from ending, against the grammar's word.
    for name in ("ignore_eos", "min_tokens", "stop", "stop_token_ids"):
        check.that(not getattr(request, name), name, "cannot be used with a constraint")
    kind = request.constraint.WhichOneof("kind")
    if kind is None:
        check.that(False, "constraint", "needs json_schema, regex, grammar or choice")
        return None

    sources: Sequence[str] = [getattr(request.constraint, kind)]
    if kind == "choice":
        sources, path = request.constraint.choice.options, "constraint.choice.options"
        if not check.at_most(sources, limits.MAX_CHOICE_OPTIONS, path, "options"):
            return None
    constraint = Constraint(kind, tuple(sources))
    check.that(sources and all(sources), constraint.path, "must not be empty")
    check.at_most("".join(sources).encode(), limits.MAX_CONSTRAINT_BYTES, constraint.path, "bytes")
    return constraint
