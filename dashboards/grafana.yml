# For /etc/grafana/provisioning/dashboards/.
apiVersion: 1
providers:
  - name: slotguard
    folder: slotguard
    type: file
    options:
      path: /usr/share/slotguard/grafana
