# Needs an adapter that serves the metric through the custom metrics API: see docs/operations.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pagewarden
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: pagewarden
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # Processor use says little: one stream keeps a replica as busy as sixty do.
    - type: Pods
      pods:
        metric:
          name: pagewarden_requests_queued
        target:
          type: AverageValue
          averageValue: "4"
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 120} # new replicas need time to load
    # An empty queue does not tell how much room is left, so shrink by one and wait.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
