apiVersion: 1
providers:
  - { name: Sightrank, type: file, options: { path: /dashboards } }
