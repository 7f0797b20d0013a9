# One replica and everything that watches it. None of it is secured, so every port is published
# on loopback only.
name: pagewarden

services:
  pagewarden:
    build:
      context: ..
      target: cpu
    image: pagewarden:cpu
    # The sidecar owns the namespace, so it stops after the server and takes its last spans.
    network_mode: service:collector
    environment:
      PAGEWARDEN_MODEL:
      HF_TOKEN:
      PAGEWARDEN_DRAIN_TIMEOUT: "25"
      OTEL_EXPORTER_OTLP_ENDPOINT: http://127.0.0.1:4317
      # Keeps the pushed metrics apart from the scraped ones, under job="inference/pagewarden".
      OTEL_RESOURCE_ATTRIBUTES: service.namespace=inference
    volumes:
      - models:/cache
    depends_on: [gateway]
    stop_grace_period: 35s
    restart: on-failure

  # OpenAI's HTTP API. The server depends on it so as to stop first, and end its streams.
  gateway:
    build:
      context: ..
      target: cpu
    command: [gateway]
    network_mode: service:collector
    environment:
      PAGEWARDEN_GATEWAY_DRAIN_TIMEOUT: "2"
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
    restart: on-failure

  collector:
    image: otel/opentelemetry-collector:0.165.0
    command: [--config=/etc/collector/config.yaml]
    environment:
      TRACES_ENDPOINT: http://jaeger:4318
      METRICS_ENDPOINT: http://prometheus:9090/api/v1/otlp
    volumes:
      - ./collector/config.yaml:/etc/collector/config.yaml:ro
    mem_limit: 256m
    networks:
      default:
        aliases: [pagewarden]
    ports:
      - 127.0.0.1:50051:50051 # the server's
      - 127.0.0.1:8000:8000 # the gateway's
    depends_on: [jaeger, prometheus]

  jaeger:
    image: jaegertracing/jaeger:2.19.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports:
      - 127.0.0.1:16686:16686
      - 127.0.0.1:4317:4317 # for the spans of callers on the host

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/pagewarden.json
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  models:
  metrics:
