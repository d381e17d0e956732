# Each case lists every alert that fires after 90 minutes, so it also shows which stay quiet.
rule_files: [alerts.yml]
tests:
  - name: A healthy service fires nothing
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'up{job="sightrank",instance="a"}', values: 1x90 }
      - { series: 'sightrank_requests_total{route="/v1/score",status="200"}', values: 0+1000x90 }
      - { series: 'sightrank_requests_total{route="/v1/score",status="503"}', values: 0+5x90 }
      - { series: 'sightrank_requests_total{route="/v1/score",status="422"}', values: 0+500x90 }
      - { series: 'sightrank_requests_total{route="/v1/events",status="200"}', values: 0+100x90 }
      - { series: 'sightrank_requests_total{route="/v1/events",status="503"}', values: 0+1x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/score",le="0.05"}', values: 0+995x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/score",le="0.1"}', values: 0+1000x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/score",le="+Inf"}', values: 0+1000x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/ads/{ad_id}",le="2.5"}', values: 0+95x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/ads/{ad_id}",le="10.0"}', values: 0+100x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/ads/{ad_id}",le="+Inf"}', values: 0+100x90 }
      - { series: 'sightrank_database_down{instance="a"}', values: 0x88 1 1 }
      - { series: 'sightrank_redis_down', values: 0x80 1x10 }
      - { series: 'sightrank_catalogue_lag_seconds{instance="a"}', values: 0.3x90 }
      - { series: 'sightrank_model_age_seconds{model="m"}', values: 90000x90 }
      - { series: 'sightrank_model_age_seconds{model="canary"}', values: 900000x90 }
      - { series: 'sightrank_unknown_ads_total', values: 0+10x90 }
      - { series: 'sightrank_candidates_sum', values: 0+100x90 }
      - { series: 'sightrank_unrecorded_requests_total', values: 7x90 }
      - { series: 'sightrank_profile_lookups_total{result="found"}', values: 0+100x90 }
      - { series: 'sightrank_profile_lookups_total{result="unavailable"}', values: 0+1x90 }
      - { series: 'sightrank_live_predicted_clicks{instance="a",model="m",ads="old"}', values: 1100x90 }
      - { series: 'sightrank_live_observed_clicks{instance="a",model="m",ads="old"}', values: 1000x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples: []

  - name: Every scorer is gone
    interval: 1m
    input_series:
      - { series: 'up{job="sightrank",instance="a"}', values: 0x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankNoScorer",role="live"}', value: 1 }
          - { labels: '{alertname="SightrankInstanceDown",instance="a",job="sightrank"}', value: 1 }

  - name: Scorers are overloaded
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_requests_total{route="/v1/score",status="200"}', values: 0+1000x90 }
      - { series: 'sightrank_requests_total{route="/v1/score",status="503"}', values: 0+50x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/score",le="0.05"}', values: 0+900x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/score",le="0.1"}', values: 0+1000x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/score",le="+Inf"}', values: 0+1000x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankScoringErrors"}', value: 1 }
          - { labels: '{alertname="SightrankScoringSlow"}', value: 1 }

  - name: A database outage pages once
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_database_down{instance="a"}', values: 1x90 }
      - { series: 'sightrank_catalogue_lag_seconds{instance="a"}', values: 0+60x90 }
      - { series: 'sightrank_requests_total{route="/v1/events",status="503"}', values: 0+100x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankDatabaseDown"}', value: 1 }

  - name: The file store hangs
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_database_down{instance="a"}', values: 0x90 }
      - { series: 'sightrank_requests_total{route="/v1/ads/{ad_id}",status="503"}', values: 0+100x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/ads/{ad_id}",le="2.5"}', values: 0x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/ads/{ad_id}",le="10.0"}', values: 0+100x90 }
      - { series: 'sightrank_request_seconds_bucket{route="/v1/ads/{ad_id}",le="+Inf"}', values: 0+100x90 }
      - { series: 'sightrank_unrecorded_requests_total', values: 0+100x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankWritesFailing"}', value: 1 }
          - { labels: '{alertname="SightrankUploadsSlow"}', value: 1 }
          - { labels: '{alertname="SightrankRequestsUnrecorded"}', value: 1 }

  - name: Redis is gone, and profiles come late
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_redis_down', values: 1x90 }
      - { series: 'sightrank_profile_lookups_total{result="found"}', values: 0+90x90 }
      - { series: 'sightrank_profile_lookups_total{result="unavailable"}', values: 0+10x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankRedisDown"}', value: 1 }
          - { labels: '{alertname="SightrankProfilesUnavailable"}', value: 1 }

  - name: A scorer falls behind
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_catalogue_lag_seconds{instance="a"}', values: 30x90 }
      - { series: 'sightrank_database_down{instance="a"}', values: 0x90 }
      - { series: 'sightrank_unknown_ads_total', values: 0+30x90 }
      - { series: 'sightrank_candidates_sum', values: 0+100x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankCatalogueLag",instance="a"}', value: 1 }
          - { labels: '{alertname="SightrankUnknownAds"}', value: 1 }

  - name: A new model does not load, and the old one ages
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_model_load_failed{model="n",reason="damaged"}', values: 1x90 }
      - { series: 'sightrank_model_age_seconds{model="m"}', values: 300000x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankModelLoadFailed",model="n",reason="damaged"}', value: 1 }
          - { labels: '{alertname="SightrankModelStale",model="m"}', value: 1 }

  - name: Drift is judged for each model and kind of ad, given enough clicks
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_live_predicted_clicks{instance="a",model="m",ads="old"}', values: 1000x90 }
      - { series: 'sightrank_live_observed_clicks{instance="a",model="m",ads="old"}', values: 1000x90 }
      - { series: 'sightrank_live_predicted_clicks{instance="a",model="m",ads="new"}', values: 700x90 }
      - { series: 'sightrank_live_observed_clicks{instance="a",model="m",ads="new"}', values: 1000x90 }
      - { series: 'sightrank_live_predicted_clicks{instance="b",model="m",ads="new"}', values: 700x90 }
      - { series: 'sightrank_live_observed_clicks{instance="b",model="m",ads="new"}', values: 1000x90 }
      - { series: 'sightrank_live_predicted_clicks{instance="a",model="silent",ads="old"}', values: 300x90 }
      - { series: 'sightrank_live_observed_clicks{instance="a",model="silent",ads="old"}', values: 0x90 }
      - { series: 'sightrank_live_predicted_clicks{instance="a",model="small",ads="new"}', values: 150x90 }
      - { series: 'sightrank_live_observed_clicks{instance="a",model="small",ads="new"}', values: 50x90 }
      - { series: 'sightrank_live_predicted_clicks{instance="b",model="small",ads="new"}', values: 150x90 }
      - { series: 'sightrank_live_observed_clicks{instance="b",model="small",ads="new"}', values: 50x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankCalibrationDrift",model="m",ads="new"}', value: 1 }
          - { labels: '{alertname="SightrankCalibrationDrift",model="silent",ads="old"}', value: 1 }

  - name: The joiner lags, records are lost, and clicks stop
    interval: 1m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x90 }
      - { series: 'sightrank_joiner_lag_seconds{instance="a"}', values: 0+60x90 }
      - { series: 'sightrank_joined_impressions{instance="a"}', values: 0+10000x90 }
      - { series: 'sightrank_joined_impressions{instance="b"}', values: 0+10000x90 }
      - { series: 'sightrank_lost_impressions{instance="a",reason="unrecorded"}', values: 0+20x90 }
      - { series: 'sightrank_lost_impressions{instance="a",reason="dropped"}', values: 500+5x90 }
      - { series: 'sightrank_click_shift{instance="a",model="m"}', values: 0.0001x90 }
      - { series: 'sightrank_click_shift{instance="a",model="n"}', values: 1.3x90 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="SightrankJoinerLag"}', value: 1 }
          - { labels: '{alertname="SightrankImpressionsLost",reason="unrecorded"}', value: 1 }
          - { labels: '{alertname="SightrankClickTrackingShifted",model="m"}', value: 1 }

  - name: A caller misspells one feature's values, and stops sending another
    interval: 5m
    input_series:
      - { series: 'sightrank_model_workers{model="m",role="live"}', values: 1x330 }
      - { series: 'sightrank_feature_values_total{feature="device",state="known"}', values: 0+10x330 }
      - { series: 'sightrank_feature_values_total{feature="device",state="unseen"}', values: 0+90x330 }
      - { series: 'sightrank_feature_values_total{feature="age",state="known"}', values: 0+100x310 31040+40x19 }
      - { series: 'sightrank_feature_values_total{feature="age",state="missing"}', values: 0x310 60+60x19 }
      - { series: 'sightrank_feature_values_total{feature="query",state="known"}', values: 0+20x330 }
      - { series: 'sightrank_feature_values_total{feature="query",state="missing"}', values: 0+80x330 }
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 27h
        exp_samples:
          - { labels: '{alertname="SightrankFeatureUnseen",feature="device"}', value: 1 }
          - { labels: '{alertname="SightrankFeatureMissing",feature="age"}', value: 1 }
