# For `promtool test rules`. Each alert is silent at first, and then fires.
rule_files: [../../docker/prometheus/alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - series: 'pagewarden_ready{job="pagewarden", instance="a"}'
        values: 1 1 stale
    alert_rule_test:
      - {alertname: PagewardenNoReplicaReady, eval_time: 3m}
      - alertname: PagewardenNoReplicaReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica can take a request.

  - interval: 1m
    input_series:
      - series: 'up{job="pagewarden", instance="a"}'
        values: 1 1 0x5
    alert_rule_test:
      - {alertname: PagewardenReplicaDown, eval_time: 3m}
      - alertname: PagewardenReplicaDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: pagewarden, instance: a}
            exp_annotations:
              summary: a does not answer scrapes.

  - interval: 1m
    input_series:
      - series: 'pagewarden_ready{job="pagewarden", instance="a"}'
        values: 0x20
    alert_rule_test:
      - {alertname: PagewardenReplicaNotReady, eval_time: 14m}
      - alertname: PagewardenReplicaNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: pagewarden, instance: a}
            exp_annotations:
              summary: a is alive but has not been ready for 15 minutes.

  - interval: 1m
    input_series:
      - series: 'gen_ai_server_request_duration_seconds_count{job="pagewarden", instance="a"}'
        values: 0+100x30
      - series: 'pagewarden_refusals_total{job="pagewarden", instance="a", reason="CACHE_BUSY"}'
        values: 0+10x30
    alert_rule_test:
      - {alertname: PagewardenRefusingRequests, eval_time: 9m}
      - alertname: PagewardenRefusingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 10% of attempts are refused with CACHE_BUSY.

  - interval: 1m
    input_series:
      - series: 'pagewarden_queue_time_seconds_bucket{job="pagewarden", instance="a", le="2.56"}'
        values: 0+90x30
      - series: 'pagewarden_queue_time_seconds_bucket{job="pagewarden", instance="a", le="5.12"}'
        values: 0+90x30
      - series: 'pagewarden_queue_time_seconds_bucket{job="pagewarden", instance="a", le="+Inf"}'
        values: 0+100x30
    alert_rule_test:
      - {alertname: PagewardenQueueSlow, eval_time: 9m}
      - alertname: PagewardenQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One request in twenty waits more than 5 seconds for admission.

  - interval: 1m
    input_series:
      - series: 'pagewarden_refusals_total{job="pagewarden", instance="a", reason="EXCEEDS_CACHE_CAPACITY"}'
        values: 0+1x30
    alert_rule_test:
      - {alertname: PagewardenRequestsNeverFit, eval_time: 14m}
      - alertname: PagewardenRequestsNeverFit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Requests keep arriving that are larger than a replica's whole pool.

  - interval: 1m
    input_series:
      - series: 'gen_ai_server_request_duration_seconds_count{job="pagewarden", instance="a"}'
        values: 0+100x30
      - series: 'pagewarden_requests_paused_total{job="pagewarden", instance="a"}'
        values: 0+20x30
    alert_rule_test:
      - {alertname: PagewardenPausingRequests, eval_time: 9m}
      - alertname: PagewardenPausingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More than one pause for every ten requests.

  - interval: 1m
    input_series:
      - series: 'pagewarden_incidents_total{job="pagewarden", instance="a"}'
        values: 0 0 0 1x5
    alert_rule_test:
      - {alertname: PagewardenIncidents, eval_time: 2m}
      - alertname: PagewardenIncidents
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: pagewarden, instance: a}
            exp_annotations:
              summary: a logged an incident.

  - interval: 1m
    input_series:
      - series: 'pagewarden_worker_restarts_total{job="pagewarden", instance="a"}'
        values: 0 0 0 1x5
    alert_rule_test:
      - {alertname: PagewardenWorkerRestarted, eval_time: 2m}
      - alertname: PagewardenWorkerRestarted
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: pagewarden, instance: a}
            exp_annotations:
              summary: a replaced its worker.

  - interval: 1m
    input_series:
      - series: 'pagewarden_reload_failed{job="pagewarden", instance="a", what="keys"}'
        values: 0 1x5
    alert_rule_test:
      - {alertname: PagewardenReloadFailed, eval_time: 2m}
      - alertname: PagewardenReloadFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: pagewarden, instance: a, what: keys}
            exp_annotations:
              summary: a cannot read its new keys.

  # A busy replica just inside every threshold, whose faults are old, raises nothing.
  - interval: 1m
    input_series:
      - series: 'up{job="pagewarden", instance="a"}'
        values: 1x30
      - series: 'pagewarden_ready{job="pagewarden", instance="a"}'
        values: 1x30
      - series: 'gen_ai_server_request_duration_seconds_count{job="pagewarden", instance="a"}'
        values: 0+100x30
      - series: 'pagewarden_refusals_total{job="pagewarden", instance="a", reason="CACHE_BUSY"}'
        values: 0+4x30
      - series: 'pagewarden_refusals_total{job="pagewarden", instance="a", reason="INVALID_REQUEST"}'
        values: 0+50x30
      - series: 'pagewarden_refusals_total{job="pagewarden", instance="a", reason="EXCEEDS_CACHE_CAPACITY"}'
        values: 0 1x30
      - series: 'pagewarden_queue_time_seconds_bucket{job="pagewarden", instance="a", le="2.56"}'
        values: 0+96x30
      - series: 'pagewarden_queue_time_seconds_bucket{job="pagewarden", instance="a", le="5.12"}'
        values: 0+96x30
      - series: 'pagewarden_queue_time_seconds_bucket{job="pagewarden", instance="a", le="+Inf"}'
        values: 0+100x30
      - series: 'pagewarden_requests_paused_total{job="pagewarden", instance="a"}'
        values: 0+9x30
      - series: 'pagewarden_incidents_total{job="pagewarden", instance="a"}'
        values: 0 1x30
      - series: 'pagewarden_worker_restarts_total{job="pagewarden", instance="a"}'
        values: 0 1x30
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25m, exp_samples: []}
