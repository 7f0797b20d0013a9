global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: pagewarden
    static_configs:
      - targets: [pagewarden:9464]
