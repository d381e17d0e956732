# One host, with a demo model trained on simulated clicks. docs/operations.md has the steps.
name: sightrank

x-secrets: &secrets secrets:/secrets:ro
x-scripts: &scripts ./deploy/compose:/scripts:ro
x-after-secrets: &after-secrets
  secrets: { condition: service_completed_successfully }

services:
  secrets:
    image: redis:7
    entrypoint: [sh, /scripts/make-secrets.sh, /secrets]
    network_mode: none
    volumes: [secrets:/secrets, *scripts]

  demo:
    build: { context: ., target: training }
    entrypoint: [sh, /scripts/with-secrets.sh, sh, /scripts/demo.sh]
    volumes: [data:/data, *secrets, *scripts]
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_started }

  sightrank:
    build: { context: ., target: cpu }
    entrypoint: [sh, /scripts/with-secrets.sh, sightrank]
    command: [serve, --host, 0.0.0.0]
    ports: ["127.0.0.1:8000:8000"]
    volumes: [data:/data, *secrets, *scripts]
    restart: unless-stopped
    stop_grace_period: 40s
    depends_on:
      demo: { condition: service_completed_successfully }

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: sightrank
      POSTGRES_PASSWORD_FILE: /secrets/postgres
    volumes: [postgres:/var/lib/postgresql/data, *secrets]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, sightrank]
      interval: 2s
      retries: 60
    restart: unless-stopped
    depends_on: *after-secrets

  redis:
    image: redis:7
    command: [redis-server, /secrets/redis.conf]
    volumes: [*secrets]
    restart: unless-stopped
    depends_on: *after-secrets

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/sightrank.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboard.json:/dashboards/sightrank.json:ro
      - *secrets
    restart: unless-stopped
    depends_on: *after-secrets

volumes:
  data:
  postgres:
  prometheus:
  secrets:
