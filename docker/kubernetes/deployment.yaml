apiVersion: apps/v1
kind: Deployment
metadata:
  name: pagewarden
spec:
  # No replicas: the autoscaler owns the count.
  selector:
    matchLabels:
      app.kubernetes.io/name: pagewarden
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pagewarden
      annotations:
        kubectl.kubernetes.io/default-container: pagewarden
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # --drain-timeout, then 5 s for the server's last export and 10 s for the sidecars.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # Service links would add PAGEWARDEN_* variables, which is where the flags are read from.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: pagewarden
      initContainers:
        # A native sidecar stops after the server, so it takes the spans of the drain. It has no
        # probe, because lost telemetry must not take a replica out of service.
        - name: collector
          restartPolicy: Always
          image: otel/opentelemetry-collector:0.165.0
          args: [--config=/etc/collector/config.yaml]
          envFrom:
            - configMapRef:
                name: pagewarden-destinations
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: collector, mountPath: /etc/collector, readOnly: true}
        # OpenAI's HTTP API. It too stops after the server, so it carries the drain's streams.
        - name: gateway
          restartPolicy: Always
          image: pagewarden:cpu
          args: [gateway]
          env:
            - {name: PAGEWARDEN_GATEWAY_DRAIN_TIMEOUT, value: "2"}
          ports:
            - {name: http, containerPort: 8000}
          # /health follows the server, which starts only once this probe has passed.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      containers:
        - name: pagewarden
          image: pagewarden:cpu
          envFrom:
            - configMapRef:
                name: pagewarden
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # /livez answers while the model loads, so a long download needs no allowance here.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            # --threads follows the CPU limit. Without one it would take the node's cores.
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: collector
          configMap:
            name: pagewarden-collector
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
