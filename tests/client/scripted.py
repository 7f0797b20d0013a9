"""A gRPC server that says what a test tells it to, for what the real one will not do on demand."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2_grpc
from grpc_status import rpc_status

from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1 import inference_pb2_grpc

PATIENCE = 30  # seconds


def status(reason, code=grpc.StatusCode.UNAVAILABLE, *details, message="No.", **metadata):
    info = error_details_pb2.ErrorInfo(
        domain=metadata.pop("domain", "pagewarden"),
        reason=reason,
        metadata={"replica_id": "r1"} | {key: str(value) for key, value in metadata.items()},
    )
    rich = status_pb2.Status(code=code.value[0], message=message)
    for detail in (info, *details):
        rich.details.add().Pack(detail)
    return rpc_status.to_status(rich)


def busy(pushback_ms, **metadata):
    refusal = status("CACHE_BUSY", grpc.StatusCode.RESOURCE_EXHAUSTED, cause="no_wait", **metadata)
    pushback = ("grpc-retry-pushback-ms", str(pushback_ms))
    return refusal._replace(trailing_metadata=(*refusal.trailing_metadata, pushback))


def piece(text, index=0, *, last=False, **fields):
    reason = pb.FINISH_REASON_STOP if last else pb.FINISH_REASON_UNSPECIFIED
    return pb.GenerateResponse(text=text, index=index, finish_reason=reason, **fields)


class Health(health.HealthServicer):
    on_check = None

    def __init__(self):
        # Otherwise a watch sends under a lock, which the thread that would finish the send takes
        # when another watch ends. Each watch now holds a thread instead.
        super().__init__(experimental_non_blocking=False)

    def Check(self, request, context):
        if self.on_check:
            self.on_check()
        return super().Check(request, context)


class ScriptedServer(inference_pb2_grpc.InferenceServiceServicer):
    """Generate sends `messages`, then fails with `error`, or waits for the caller if `hold`."""

    def __init__(self, listen="127.0.0.1:0", options=(), credentials=None):
        self.messages = []
        self.error = None
        self.hold = False
        self.ledger = pb.CacheStatsResponse()
        self.requests = []
        self.headers = []  # of each Generate and Cancel
        self.certificates = []  # of each Generate's caller, under mutual TLS
        self.live_ids = set()
        self.listing = []  # given one to a page
        self.hung_up = threading.Event()
        self.health = Health()
        self.set_ready(True)
        self._server = grpc.server(
            ThreadPoolExecutor(64), options=[("grpc.max_receive_message_length", -1), *options]
        )
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        if credentials:
            port = self._server.add_secure_port(listen, credentials)
        else:
            port = self._server.add_insecure_port(listen)
        self.address = f"{listen.rpartition(':')[0]}:{port}"
        self._server.start()

    def set_ready(self, ready):
        for service in ("", "pagewarden.v1.InferenceService"):
            self.health.set(service, "SERVING" if ready else "NOT_SERVING")

    def stop(self, grace=None):
        self._server.stop(grace).wait()

    def Generate(self, request, context):
        self.requests.append(request)
        self.headers.append(dict(context.invocation_metadata()))
        self.certificates += context.auth_context().get("x509_pem_cert", [])
        self._watch(context)
        yield from self.messages
        self._finish(context)

    def Cancel(self, request, context):
        self.headers.append(dict(context.invocation_metadata()))
        return pb.CancelResponse(found=request.request_id in self.live_ids)

    def ListRequests(self, request, context):
        self._finish(context)
        listing = [each for each in self.listing if request.tenant in ("", each.tenant)]
        end = int(request.page_token or 0) + 1
        token = str(end) if end < len(listing) else ""
        return pb.ListRequestsResponse(requests=listing[end - 1 : end], next_page_token=token)

    def Tokenize(self, request, context):
        return pb.TokenizeResponse(token_ids=[2**30] * len(request.prompt))

    def Detokenize(self, request, context):
        return pb.DetokenizeResponse(text="a" * 80 * len(request.token_ids))

    def CacheStats(self, request, context):
        self._watch(context)
        self._finish(context)
        return self.ledger

    def _watch(self, context):
        if self.hold and not context.add_callback(self.hung_up.set):
            self.hung_up.set()  # the call is already over

    def _finish(self, context):
        if self.error:
            context.abort_with_status(self.error)
        if self.hold:
            self.hung_up.wait(2 * PATIENCE)
