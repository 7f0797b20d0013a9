apiVersion: v1
kind: Service
metadata:
  name: pagewarden-http
  labels:
    app.kubernetes.io/name: pagewarden
spec:
  # An HTTP client neither balances nor checks health, so this one has an address and lists only
  # ready replicas.
  selector:
    app.kubernetes.io/name: pagewarden
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
