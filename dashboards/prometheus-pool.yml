# For a Prometheus on the central manager, beside `slotguard pool serve`.
global:
  evaluation_interval: 30s

rule_files:
  - /usr/share/slotguard/rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: slotguard
    # No longer than the agent's scrape_interval, or a job's final totals can be missed.
    scrape_interval: 30s
    # A target label such as `owner`, `group` or `slot` would otherwise take the place of each job's own.
    honor_labels: true
    http_sd_configs:
      - url: http://127.0.0.1:9766/targets
    # A node that has a web config is called over TLS. Remove the signs before the lines that yours needs.
    # scheme: https
    # tls_config: {ca_file: /etc/slotguard/ca.crt, cert_file: /etc/prometheus/client.crt, key_file: /etc/prometheus/client.key}
    # basic_auth: {username: prometheus, password_file: /etc/prometheus/slotguard.password}

  - job_name: slotguard-pool
    static_configs:
      - targets: ["127.0.0.1:9766"]
