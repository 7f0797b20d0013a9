"""An OTLP receiver on loopback that keeps what it is sent."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def attributes(holder):
    def plain(value):
        kind = value.WhichOneof("value")
        is_list = kind == "array_value"
        return (
            [plain(each) for each in value.array_value.values] if is_list else getattr(value, kind)
        )

    return {each.key: plain(each.value) for each in holder.attributes}


class _Receiver:
    def __init__(self, reply):
        self.requests = []
        self.seconds_left = None  # of the last call's deadline
        self._reply = reply

    def Export(self, request, context):  # noqa: N802
        self.seconds_left = context.time_remaining()
        self.requests.append(request)
        return self._reply


class Collector:
    def __init__(self):
        self.traces = _Receiver(trace_service_pb2.ExportTraceServiceResponse())
        self.metrics = _Receiver(metrics_service_pb2.ExportMetricsServiceResponse())
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self.traces, self._server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(self.metrics, self._server)
        self.endpoint = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()

    def spans(self):
        batches = [each for request in self.traces.requests for each in request.resource_spans]
        return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]

    def metric_names(self):
        batches = [each for request in self.metrics.requests for each in request.resource_metrics]
        return {each.name for b in batches for scope in b.scope_metrics for each in scope.metrics}
