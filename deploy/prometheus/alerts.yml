# docs/operations.md has a runbook entry under each alert's name. Only `page` should wake anyone.
groups:
  - name: sightrank
    rules:
      - alert: SightrankNoScorer
        expr: absent(sightrank_model_workers{role="live"})
        for: 2m
        labels: { severity: page }
        annotations: { summary: No worker is serving a model }

      - alert: SightrankScoringErrors
        expr: |
          sum(rate(sightrank_requests_total{route="/v1/score", status=~"5.."}[5m]))
            / sum(rate(sightrank_requests_total{route="/v1/score"}[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations: { summary: Over 1% of scoring requests fail or are shed }

      - alert: SightrankScoringSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(sightrank_request_seconds_bucket{route="/v1/score"}[5m])))
            > 0.05
        for: 10m
        labels: { severity: page }
        annotations: { summary: The p99 of scoring is over 50 ms }

      - alert: SightrankDatabaseDown
        expr: max(sightrank_database_down) == 1
        for: 2m
        labels: { severity: page }
        annotations: { summary: "The database is not answering: scoring goes on, and writes are refused" }

      - alert: SightrankWritesFailing
        expr: |
          sum(rate(sightrank_requests_total{route=~"/v1/(ads|events|users).*", status=~"5.."}[5m]))
            / sum(rate(sightrank_requests_total{route=~"/v1/(ads|events|users).*"}[5m])) > 0.05
          unless on () max(sightrank_database_down) == 1
        for: 10m
        labels: { severity: page }
        annotations: { summary: "Over 5% of requests for ads, events and users fail" }

      - alert: SightrankJoinerLag
        expr: max(sightrank_joiner_lag_seconds) > 60
        for: 2m
        labels: { severity: page }
        annotations: { summary: "Events wait over a minute to be joined, and their records may go first" }

      - alert: SightrankInstanceDown
        expr: up{job="sightrank"} == 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} cannot be scraped" }

      - alert: SightrankCatalogueLag
        expr: sightrank_catalogue_lag_seconds > 10 unless sightrank_database_down == 1
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} is over 10 s behind the database" }

      - alert: SightrankRedisDown
        expr: max(sightrank_redis_down) == 1
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Redis is failing, and the database takes its reads" }

      - alert: SightrankModelLoadFailed
        expr: max by (model, reason) (sightrank_model_load_failed) == 1
        for: 2m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.model }} is promoted but not serving: {{ $labels.reason }}" }

      - alert: SightrankModelStale
        expr: |
          max by (model) (sightrank_model_age_seconds) > 3 * 86400
          and on (model) sightrank_model_workers{role="live"}
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.model }} is live and over three days old" }

      # Every server reports the same totals, hence max. From 200 clicks on, 25% is three standard errors.
      - alert: SightrankCalibrationDrift
        expr: |
          abs(ln(
            max by (model, ads) (sightrank_live_predicted_clicks)
              / max by (model, ads) (sightrank_live_observed_clicks)
          )) > scalar(ln(vector(1.25)))
          and on (model, ads) (sightrank_live_predicted_clicks >= 200 or sightrank_live_observed_clicks >= 200)
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.model }} is over 25% off the clicks on {{ $labels.ads }} ads" }

      - alert: SightrankUnknownAds
        expr: sum(rate(sightrank_unknown_ads_total[5m])) / sum(rate(sightrank_candidates_sum[5m])) > 0.2
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: Over 20% of candidates are not in the catalogue }

      - alert: SightrankFeatureUnseen
        expr: |
          sum by (feature) (rate(sightrank_feature_values_total{state="unseen"}[15m]))
            / sum by (feature) (rate(sightrank_feature_values_total[15m])) > 0.5
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Most values of {{ $labels.feature }} are ones that training never saw" }

      # Some features are often missing, so the share is compared with yesterday's.
      - alert: SightrankFeatureMissing
        expr: |
          sum by (feature) (rate(sightrank_feature_values_total{state="missing"}[15m]))
            / sum by (feature) (rate(sightrank_feature_values_total[15m]))
          > (
            clamp_max(0.3 + sum by (feature) (rate(sightrank_feature_values_total{state="missing"}[1h] offset 1d))
              / (sum by (feature) (rate(sightrank_feature_values_total[1h] offset 1d)) > 0), 0.99)
            or 0 * sum by (feature) (sightrank_feature_values_total) + 0.99
          )
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.feature }} is missing from far more requests than yesterday, or from all" }

      - alert: SightrankUploadsSlow
        expr: |
          histogram_quantile(0.9, sum by (le) (rate(sightrank_request_seconds_bucket{route="/v1/ads/{ad_id}"}[5m])))
            > 2.5
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: The p90 of requests for ads is over 2.5 s }

      - alert: SightrankProfilesUnavailable
        expr: |
          sum(rate(sightrank_profile_lookups_total{result="unavailable"}[5m]))
            / sum(rate(sightrank_profile_lookups_total[5m])) > 0.05
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: Over 5% of profile lookups miss their deadline }

      - alert: SightrankRequestsUnrecorded
        expr: sum(rate(sightrank_unrecorded_requests_total[5m])) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Scored requests are not being recorded, so their clicks cannot be trained on" }

      # These totals only grow, but are gauges, since every server reads them from the database.
      - alert: SightrankImpressionsLost
        expr: |
          delta(max by (reason) (sightrank_lost_impressions)[30m:1m])
            > scalar(0.001 * delta(max(sightrank_joined_impressions)[30m:1m]))
        labels: { severity: ticket }
        annotations: { summary: "Over 0.1% of impressions are {{ $labels.reason }}, so no log will have them" }

      - alert: SightrankClickTrackingShifted
        expr: max by (model) (sightrank_click_shift) > 1.5 or min by (model) (sightrank_click_shift) < 1 / 1.5
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "The clicks of all ads together are far from what {{ $labels.model }} expects" }
