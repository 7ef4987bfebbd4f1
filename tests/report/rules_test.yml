# For `promtool test rules`. Its clock starts at 0, so earlier timestamps are negative.
# In each test the instance "ill" must fire the alert, and no other instance may.
rule_files:
  - ../../contrib/meshtrace.rules.yml
evaluation_interval: 5m

tests:
  - name: open findings
    input_series:
      - {series: 'meshtrace_findings_open{instance="ill"}', values: "3"}
      - {series: 'meshtrace_findings_open{instance="well"}', values: "0"}
      - {series: 'meshtrace_findings_accepted{instance="well"}', values: "2"}
    alert_rule_test:
      - eval_time: 0m
        alertname: MeshtraceForgery
        exp_alerts:
          - exp_labels: {instance: ill, severity: critical}
            exp_annotations:
              summary: "Dry runs change durable files on ill: 3 open"
              description: Run `meshtrace status`, then `meshtrace dump TOOL` to see who wrote what.

  - name: passes that stopped, but not one that is late or long
    input_series:
      - {series: 'meshtrace_cadence_seconds{instance="ill"}', values: "86400"}
      - {series: 'meshtrace_last_pass_timestamp_seconds{instance="ill"}', values: "-133200"}
      - {series: 'meshtrace_last_pass_duration_seconds{instance="ill"}', values: "2700"}
      - {series: 'meshtrace_cadence_seconds{instance="late"}', values: "86400"}
      - {series: 'meshtrace_last_pass_timestamp_seconds{instance="late"}', values: "-126000"}
      - {series: 'meshtrace_last_pass_duration_seconds{instance="late"}', values: "2700"}
      - {series: 'meshtrace_cadence_seconds{instance="long"}', values: "86400"}
      - {series: 'meshtrace_last_pass_timestamp_seconds{instance="long"}', values: "-133200"}
      - {series: 'meshtrace_last_pass_duration_seconds{instance="long"}', values: "133000"}
    alert_rule_test:
      - eval_time: 0m
        alertname: MeshtracePassesStopped
        exp_alerts:
          - exp_labels: {instance: ill, severity: critical}
            exp_annotations:
              summary: No pass has begun on ill for 1d 13h 0m 0s
              description: Check the timer or cron entry, and run `sudo meshtrace doctor`.

  - name: metrics that are gone for longer than a reboot
    interval: 5m
    input_series:
      - {series: 'meshtrace_tools{instance="ill"}', values: "700 stale"}
      - {series: 'meshtrace_tools{instance="rebooting"}', values: "700+0x20 stale"}
      - {series: 'meshtrace_tools{instance="well"}', values: "700+0x30"}
    promql_expr_test:
      - eval_time: 2h
        expr: &firing count by (alertname, instance, tool, from) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="MeshtraceMetricsGone", instance="ill"}', value: 1}

  - name: a verdict that is stale
    input_series:
      - {series: 'meshtrace_stale_after_seconds{instance="ill"}', values: "1209600"}
      - {series: 'meshtrace_oldest_verdict_timestamp_seconds{instance="ill"}', values: "-1296000"}
      - {series: 'meshtrace_stale_after_seconds{instance="well"}', values: "1209600"}
      - {series: 'meshtrace_oldest_verdict_timestamp_seconds{instance="well"}', values: "-1123200"}
    promql_expr_test:
      - eval_time: 0m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceVerdictTooOld", instance="ill"}', value: 1}

  - name: tools that were never judged
    input_series:
      - {series: 'meshtrace_tools_never_judged{instance="ill"}', values: "2"}
      - {series: 'meshtrace_tools_never_judged{instance="well"}', values: "0"}
    promql_expr_test:
      - eval_time: 0m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceNeverJudged", instance="ill"}', value: 1}

  - name: a tool that waits for a week, but not a different one each day
    interval: 1d
    input_series:
      - {series: 'meshtrace_tool_uncovered_info{instance="ill", tool="a", coverage="changed"}', values: "1+0x7"}
      - {series: 'meshtrace_tool_uncovered_info{instance="well", tool="a", coverage="changed"}', values: "1+0x4"}
      - {series: 'meshtrace_tool_uncovered_info{instance="well", tool="b", coverage="changed"}', values: "_x4 1+0x3"}
    promql_expr_test:
      - eval_time: 7d
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceToolsWaiting", instance="ill"}', value: 1}

  - name: a lap that stays longer than the cadence
    interval: 5m
    input_series:
      - {series: 'meshtrace_cadence_seconds{instance="ill"}', values: "86400+0x300"}
      - {series: 'meshtrace_lap_seconds{instance="ill"}', values: "99000+0x300"}
      - {series: 'meshtrace_cadence_seconds{instance="lately"}', values: "86400+0x300"}
      - {series: 'meshtrace_lap_seconds{instance="lately"}', values: "80000+0x200 99000+0x100"}
    promql_expr_test:
      - eval_time: 25h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceLapOutgrowsCadence", instance="ill"}', value: 1}

  - name: blind runs, lost events or both make one alert
    input_series:
      - {series: 'meshtrace_last_pass_blind_runs{instance="ill"}', values: "1 0 1 0"}
      - {series: 'meshtrace_last_pass_events_lost{instance="ill"}', values: "0 9 9 0"}
      - {series: 'meshtrace_last_pass_blind_runs{instance="well"}', values: "0 0 0 0"}
      - {series: 'meshtrace_last_pass_events_lost{instance="well"}', values: "0 0 0 0"}
    interval: 5m
    promql_expr_test:
      - eval_time: 0m
        expr: *firing
        exp_samples: &blind
          - {labels: '{alertname="MeshtraceBlindRuns", instance="ill"}', value: 1}
      - {eval_time: 5m, expr: *firing, exp_samples: *blind}
      - {eval_time: 10m, expr: *firing, exp_samples: *blind}
      - {eval_time: 15m, expr: *firing, exp_samples: []}

  - name: quarantine names the tool
    input_series:
      - {series: 'meshtrace_tool_quarantined_info{instance="ill", tool="mesh-power"}', values: "1"}
    promql_expr_test:
      - eval_time: 0m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceToolQuarantined", instance="ill", tool="mesh-power"}', value: 1}

  - name: the fallback backend, whatever the window
    input_series:
      - {series: 'meshtrace_last_pass_swept{instance="ill", backend="fanotify", from="mesh-a", wrapped="0"}', values: "0"}
      - {series: 'meshtrace_last_pass_swept{instance="well", backend="ebpf", from="mesh-a", wrapped="0"}', values: "18"}
    promql_expr_test:
      - eval_time: 0m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceFallbackBackend", instance="ill"}', value: 1}

  - name: a forged file, and no other state
    input_series:
      - {series: 'meshtrace_file_liveness_info{instance="ill", path="/m/a", state="forged"}', values: "1"}
      - {series: 'meshtrace_file_liveness_info{instance="well", path="/m/a", state="unknown"}', values: "1"}
    promql_expr_test:
      - eval_time: 0m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceFileForged", instance="ill"}', value: 1}

  - name: an observer that was killed or stopped, but not one that restarted or was removed
    interval: 5m
    input_series:
      - {series: 'meshtrace_observer_expected{instance="killed"}', values: "1+0x4"}
      - {series: 'meshtrace_observer_up{instance="killed"}', values: "1+0x4"}
      - {series: 'meshtrace_observer_heartbeat_timestamp_seconds{instance="killed"}', values: "0+0x4"}
      - {series: 'meshtrace_observer_expected{instance="blind"}', values: "1+0x4"}
      - {series: 'meshtrace_observer_up{instance="blind"}', values: "0+0x4"}
      - {series: 'meshtrace_observer_heartbeat_timestamp_seconds{instance="blind"}', values: "0+300x4"}
      - {series: 'meshtrace_observer_expected{instance="restarting"}', values: "1+0x4"}
      - {series: 'meshtrace_observer_up{instance="restarting"}', values: "1 1 1 1 0"}
      - {series: 'meshtrace_observer_heartbeat_timestamp_seconds{instance="restarting"}', values: "0+300x4"}
      - {series: 'meshtrace_observer_expected{instance="removed"}', values: "0+0x4"}
      - {series: 'meshtrace_observer_up{instance="removed"}', values: "0+0x4"}
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="MeshtraceObserverDown", instance="killed"}', value: 1}
          - {labels: '{alertname="MeshtraceObserverDown", instance="blind"}', value: 1}
