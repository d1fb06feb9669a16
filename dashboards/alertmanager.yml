route:
  receiver: admins
  group_by: [alertname, instance]
  routes:
    # An alert with the label evict="true" goes to `slotguard pool serve`, which passes it on to its node.
    - matchers: ['evict="true"']
      receiver: evict
      group_wait: 5s
      group_interval: 30s
      continue: true
    - receiver: admins

receivers:
  # Add your mail or chat settings here.
  - name: admins
  - name: evict
    webhook_configs:
      - url: http://127.0.0.1:9766/webhook
        send_resolved: false
        max_alerts: 200
        http_config:
          authorization:
            credentials_file: /etc/prometheus/slotguard.token
