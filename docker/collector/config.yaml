# The sidecar, under compose and Kubernetes alike. Each destination is an OTLP/HTTP base URL.
receivers:
  otlp:
    protocols:
      grpc:
        # It shares the server's network namespace, and nothing else may send to it.
        endpoint: 127.0.0.1:4317

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 200 # of the container's 256
    spike_limit_mib: 50

exporters:
  otlp_http/traces:
    endpoint: ${env:TRACES_ENDPOINT}
  otlp_http/metrics:
    endpoint: ${env:METRICS_ENDPOINT}

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/traces]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/metrics]
