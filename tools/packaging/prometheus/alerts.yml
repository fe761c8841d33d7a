# Alerts for Ringwake. Give each cluster a scrape job of its own, with a name that starts with "ringwake".
groups:
  - name: ringwake
    rules:
      - alert: RingwakeNodeDown
        expr: up{job=~"ringwake.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Look at its log, and run ringwake doctor there."
      - alert: RingwakeNodeNotReady
        expr: ringwake_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs but is out of service. Its /ready page says why."
      - alert: RingwakeNoActiveController
        expr: sum by (job) (ringwake_active_controller) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No failed leader can be replaced. Start a majority of the voters."
      - alert: RingwakeOfflinePartitions
        expr: max by (job) (ringwake_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Partitions without a leader: {{ $value }}. ringwake cluster status says why."
      - alert: RingwakeUnderMinIsr
        expr: sum by (job) (ringwake_under_min_isr_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Partitions that refuse acks=all: {{ $value }}. ringwake cluster status says why."
      - alert: RingwakeUnderReplicated
        expr: sum by (job) (ringwake_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Partitions short of in-sync replicas: {{ $value }}. ringwake cluster status says why."
      - alert: RingwakeIsrFlapping
        # For each partition led, so that one restart of a follower does not count as many.
        expr: increase(ringwake_isr_shrinks_total[15m]) / (ringwake_leaders > 0) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Followers of {{ $labels.instance }} keep falling behind. Its log names them."
      - alert: RingwakeUncleanElection
        expr: increase(ringwake_unclean_leader_elections_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} took over a partition, and committed records may be lost."
      - alert: RingwakeDamagedReplicas
        expr: ringwake_damaged_replicas > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has damage that no peer has repaired. Check its disk."
      - alert: RingwakeWritesRefused
        expr: ringwake_writes_refused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has run out of disk space or file descriptors."
      - alert: RingwakeDiskFilling
        expr: ringwake_disk_free_bytes / ringwake_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has under a tenth of its disk left. Lower retention, or add space."
      - alert: RingwakeSlowFlushes
        expr: histogram_quantile(0.99, rate(ringwake_flush_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One flush in a hundred takes over 100 ms on {{ $labels.instance }}. Check its disk."
      - alert: RingwakeConsumerFallingBehind
        expr: ringwake_consumer_lag_records > 10000 and deriv(ringwake_consumer_lag_records[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} keeps falling further behind on {{ $labels.topic }}."
