apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../collector
  - deployment.yaml
  - service.yaml
  - http-service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
configMapGenerator:
  # Any flag of `pagewarden serve`, as its variable. A change rolls the pods.
  - name: pagewarden
    literals:
      - PAGEWARDEN_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - PAGEWARDEN_CACHE_MEMORY=1GiB
      - PAGEWARDEN_DRAIN_TIMEOUT=25
      - OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4317
      - OTEL_RESOURCE_ATTRIBUTES=service.namespace=inference
  - name: pagewarden-destinations
    literals:
      - TRACES_ENDPOINT=http://jaeger.observability:4318
      - METRICS_ENDPOINT=http://prometheus.observability:9090/api/v1/otlp
