route:
  receiver: admins
  group_by: [alertname, instance]
  routes:
    # An alert with the label evict="true" goes to the agent on its node. Repeat this route and its receiver for each node.
    - matchers: ['evict="true"', 'instance="127.0.0.1:9765"']
      receiver: evict-127.0.0.1
      group_wait: 5s
      group_interval: 30s
      continue: true
    - receiver: admins

receivers:
  # Add your mail or chat settings here.
  - name: admins
  - name: evict-127.0.0.1
    webhook_configs:
      - url: http://127.0.0.1:9765/webhook
        send_resolved: false
        max_alerts: 200
        http_config:
          authorization:
            credentials_file: /etc/prometheus/slotguard.token
