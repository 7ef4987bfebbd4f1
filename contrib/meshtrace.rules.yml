# Prometheus alerts on the metrics that `sweep` and `observe` write with --textfile.
# The file changes only while one of them runs, so ages are taken from timestamps and time().
groups:
  - name: meshtrace
    rules:
      - alert: MeshtraceForgery
        expr: meshtrace_findings_open > 0
        labels:
          severity: critical
        annotations:
          summary: "Dry runs change durable files on {{ $labels.instance }}: {{ $value }} open"
          description: Run `meshtrace status`, then `meshtrace dump TOOL` to see who wrote what.

      # The second half spares a long pass that is still making progress.
      - alert: MeshtracePassesStopped
        expr: |
          time() - meshtrace_last_pass_timestamp_seconds > 1.5 * meshtrace_cadence_seconds
          and
          time() - meshtrace_last_pass_timestamp_seconds - meshtrace_last_pass_duration_seconds > 3600
        labels:
          severity: critical
        annotations:
          summary: "No pass has begun on {{ $labels.instance }} for {{ $value | humanizeDuration }}"
          description: Check the timer or cron entry, and run `sudo meshtrace doctor`.

      # Without its file, every other rule here is silent.
      - alert: MeshtraceMetricsGone
        expr: max_over_time(meshtrace_tools[2d]) unless meshtrace_tools
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "meshtrace's metrics have gone from {{ $labels.instance }}"
          description: Check node_exporter, and that --textfile names a file in its textfile folder.

      - alert: MeshtraceVerdictTooOld
        expr: time() - meshtrace_oldest_verdict_timestamp_seconds > meshtrace_stale_after_seconds
        labels:
          severity: warning
        annotations:
          summary: "A verdict on {{ $labels.instance }} is {{ $value | humanizeDuration }} old"
          description: >-
            A tool is not being reached, or its runs have become inconclusive.
            `meshtrace status` lists the stale tools.

      - alert: MeshtraceNeverJudged
        expr: meshtrace_tools_never_judged > 0
        labels:
          severity: warning
        annotations:
          summary: "Tools on {{ $labels.instance }} were run and never judged: {{ $value }}"
          description: No run was conclusive, so a forgery would go unnoticed. `meshtrace status` says why.

      # Tools are added and edited every day, so only those that then wait for a week count.
      - alert: MeshtraceToolsWaiting
        expr: |
          count without (tool) (
            meshtrace_tool_uncovered_info{coverage=~"changed|not-run"}
            and meshtrace_tool_uncovered_info offset 7d
          )
        labels:
          severity: warning
        annotations:
          summary: "Tools on {{ $labels.instance }} have been {{ $labels.coverage }} for a week: {{ $value }}"
          description: Run `sudo meshtrace sweep --changed`, and see `meshtrace forecast` for longer passes.

      # The first few tools of a new store are a poor guide to the mean cost.
      - alert: MeshtraceLapOutgrowsCadence
        expr: meshtrace_lap_seconds > meshtrace_cadence_seconds
        for: 1d
        labels:
          severity: warning
        annotations:
          summary: "A lap on {{ $labels.instance }} needs {{ $value | humanizeDuration }}, more than the cadence"
          description: No budget can close a pass. `meshtrace forecast` gives the least change that would.

      - alert: MeshtraceBlindRuns
        expr: meshtrace_last_pass_blind_runs > 0 or meshtrace_last_pass_events_lost > 0
        labels:
          severity: warning
        annotations:
          summary: "The last pass on {{ $labels.instance }} missed its control or lost events"
          description: Those runs may hide a forgery. Run `sudo meshtrace doctor`.

      - alert: MeshtraceToolQuarantined
        expr: meshtrace_tool_quarantined_info
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.tool }} is in quarantine on {{ $labels.instance }}"
          description: Three passes in a row ended while its test ran. It may be taking the machine down.

      # The window's labels change with every pass, and would make a new alert each time.
      - alert: MeshtraceFallbackBackend
        expr: count without (from, wrapped) (meshtrace_last_pass_swept{backend="fanotify"})
        labels:
          severity: info
        annotations:
          summary: "meshtrace traces without eBPF on {{ $labels.instance }}"
          description: More runs will be inconclusive. `sudo meshtrace doctor` says how to get eBPF.

      - alert: MeshtraceFileForged
        expr: meshtrace_file_liveness_info{state="forged"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.path }} on {{ $labels.instance }} is fresh only through dry runs"
          description: Its service is probably dead. `meshtrace liveness` names the tests that hide it.

      # An observer that was killed leaves its last file behind, which says that it is up.
      - alert: MeshtraceObserverDown
        expr: |
          meshtrace_observer_expected == 1
          and
          (meshtrace_observer_up == 0 or time() - meshtrace_observer_heartbeat_timestamp_seconds > 300)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The observer on {{ $labels.instance }} is down or blind"
          description: Dry runs go unjudged and unprotected. Run `meshtrace status` and `systemctl status meshtrace-observe`.
