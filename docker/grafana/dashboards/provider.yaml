apiVersion: 1
providers:
  - name: pagewarden
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
