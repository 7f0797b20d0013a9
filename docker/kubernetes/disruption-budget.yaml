apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pagewarden
spec:
  maxUnavailable: 1
  # A replica that never becomes ready must not hold up the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: pagewarden
