apiVersion: v1
kind: Service
metadata:
  name: pagewarden
  labels:
    app.kubernetes.io/name: pagewarden
spec:
  # Headless, so that DNS lists every replica and the client balances its calls. A cluster
  # address would pin each client's one connection to one replica.
  clusterIP: None
  # Cancel must reach a replica that is draining. The clients' health checks keep new work off it.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: pagewarden
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
