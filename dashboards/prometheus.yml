global:
  evaluation_interval: 15s

rule_files:
  - /usr/share/slotguard/rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

# For one node, on which Prometheus runs too. prometheus-pool.yml finds the nodes of a pool.
scrape_configs:
  - job_name: slotguard
    # No longer than the agent's scrape_interval, or a job's final totals can be missed.
    scrape_interval: 15s
    # A target label such as `owner`, `group` or `slot` would otherwise take the place of each job's own.
    honor_labels: true
    static_configs:
      - targets: ["127.0.0.1:9765"]
