# docs/operations.md says what to do about each.
groups:
  - name: pagewarden
    rules:
      - alert: PagewardenNoReplicaReady
        expr: absent(pagewarden_ready{job="pagewarden"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica can take a request.

      - alert: PagewardenReplicaDown
        expr: up{job="pagewarden"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: PagewardenReplicaNotReady
        expr: pagewarden_ready{job="pagewarden"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is alive but has not been ready for 15 minutes."

      - alert: PagewardenRefusingRequests
        expr: |
          sum(rate(pagewarden_refusals_total{job="pagewarden", reason="CACHE_BUSY"}[5m]))
            / sum(rate(gen_ai_server_request_duration_seconds_count{job="pagewarden"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts are refused with CACHE_BUSY."

      - alert: PagewardenQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (le) (rate(pagewarden_queue_time_seconds_bucket{job="pagewarden"}[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits more than 5 seconds for admission.

      - alert: PagewardenRequestsNeverFit
        expr: sum(rate(pagewarden_refusals_total{job="pagewarden", reason="EXCEEDS_CACHE_CAPACITY"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep arriving that are larger than a replica's whole pool.

      - alert: PagewardenPausingRequests
        expr: |
          sum(rate(pagewarden_requests_paused_total{job="pagewarden"}[5m]))
            / sum(rate(gen_ai_server_request_duration_seconds_count{job="pagewarden"}[5m]))
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one pause for every ten requests.

      - alert: PagewardenIncidents
        expr: increase(pagewarden_incidents_total{job="pagewarden"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} logged an incident."

      - alert: PagewardenWorkerRestarted
        expr: increase(pagewarden_worker_restarts_total{job="pagewarden"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} replaced its worker."

      - alert: PagewardenReloadFailed
        expr: pagewarden_reload_failed{job="pagewarden"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read its new {{ $labels.what }}."
