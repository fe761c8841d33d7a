# For `promtool test rules`. Each alert is quiet at first, and later fires for the faulty series alone.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: RingwakeNodeDown, other jobs are not ours
    interval: 1m
    input_series:
      - {series: 'up{job="ringwake",instance="a"}', values: 1 0x9}
      - {series: 'up{job="ringwake",instance="b"}', values: 1x9}
      - {series: 'up{job="other",instance="c"}', values: 0x9}
    alert_rule_test:
      - {alertname: RingwakeNodeDown, eval_time: 2m}
      - alertname: RingwakeNodeDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringwake, instance: a}
            exp_annotations:
              summary: "a does not answer. Look at its log, and run ringwake doctor there."
  - name: RingwakeNodeNotReady, a start takes a while
    interval: 1m
    input_series:
      - {series: 'ringwake_ready{job="ringwake",instance="a"}', values: 0x9}
      - {series: 'ringwake_ready{job="ringwake",instance="b"}', values: 0 0 1x7}
    alert_rule_test:
      - {alertname: RingwakeNodeNotReady, eval_time: 4m}
      - alertname: RingwakeNodeNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringwake, instance: a}
            exp_annotations:
              summary: "a runs but is out of service. Its /ready page says why."
  - name: RingwakeNoActiveController, one node is enough
    interval: 1m
    input_series:
      - {series: 'ringwake_active_controller{job="ringwake",instance="a"}', values: 1x4 0x4}
      - {series: 'ringwake_active_controller{job="ringwake",instance="b"}', values: 0x9}
    alert_rule_test:
      - {alertname: RingwakeNoActiveController, eval_time: 4m}
      - alertname: RingwakeNoActiveController
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringwake}
            exp_annotations:
              summary: "No failed leader can be replaced. Start a majority of the voters."
  - name: RingwakeOfflinePartitions, every broker counts the whole cluster
    interval: 1m
    input_series:
      - {series: 'ringwake_offline_partitions{job="ringwake",instance="a"}', values: 0x4 2x4}
      - {series: 'ringwake_offline_partitions{job="ringwake",instance="b"}', values: 0x4 2x4}
    alert_rule_test:
      - {alertname: RingwakeOfflinePartitions, eval_time: 4m}
      - alertname: RingwakeOfflinePartitions
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringwake}
            exp_annotations:
              summary: "Partitions without a leader: 2. ringwake cluster status says why."
  - name: RingwakeUnderMinIsr, each leader counts its own
    interval: 1m
    input_series:
      - {series: 'ringwake_under_min_isr_partitions{job="ringwake",instance="a"}', values: 0x4 2x4}
      - {series: 'ringwake_under_min_isr_partitions{job="ringwake",instance="b"}', values: 0x4 2x4}
    alert_rule_test:
      - {alertname: RingwakeUnderMinIsr, eval_time: 4m}
      - alertname: RingwakeUnderMinIsr
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringwake}
            exp_annotations:
              summary: "Partitions that refuse acks=all: 4. ringwake cluster status says why."
  - name: RingwakeUnderReplicated, a restart passes
    interval: 1m
    input_series:
      - {series: 'ringwake_under_replicated_partitions{job="ringwake",instance="a"}', values: 3x5 0x9 3x15}
      - {series: 'ringwake_under_replicated_partitions{job="ringwake",instance="b"}', values: 3x5 0x9 3x15}
    alert_rule_test:
      - {alertname: RingwakeUnderReplicated, eval_time: 12m}
      - alertname: RingwakeUnderReplicated
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringwake}
            exp_annotations:
              summary: "Partitions short of in-sync replicas: 6. ringwake cluster status says why."
  - name: RingwakeIsrFlapping, one restart of a follower is no flapping
    interval: 1m
    input_series:
      - {series: 'ringwake_isr_shrinks_total{job="ringwake",instance="a"}', values: 0x10 10+10x20}
      - {series: 'ringwake_leaders{job="ringwake",instance="a"}', values: 10x30}
      - {series: 'ringwake_isr_shrinks_total{job="ringwake",instance="b"}', values: 0x10 500x20}
      - {series: 'ringwake_leaders{job="ringwake",instance="b"}', values: 500x30}
    alert_rule_test:
      - {alertname: RingwakeIsrFlapping, eval_time: 10m}
      - alertname: RingwakeIsrFlapping
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringwake, instance: a}
            exp_annotations:
              summary: "Followers of a keep falling behind. Its log names them."
  - name: RingwakeUncleanElection, an old one is forgotten
    interval: 1m
    input_series:
      - {series: 'ringwake_unclean_leader_elections_total{job="ringwake",instance="a"}', values: 0x4 1x4}
      - {series: 'ringwake_unclean_leader_elections_total{job="ringwake",instance="b"}', values: 1x9}
    alert_rule_test:
      - {alertname: RingwakeUncleanElection, eval_time: 4m}
      - alertname: RingwakeUncleanElection
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringwake, instance: a}
            exp_annotations:
              summary: "a took over a partition, and committed records may be lost."
  - name: RingwakeDamagedReplicas, a repair ends it
    interval: 1m
    input_series:
      - {series: 'ringwake_damaged_replicas{job="ringwake",instance="a"}', values: 1x9}
      - {series: 'ringwake_damaged_replicas{job="ringwake",instance="b"}', values: 1 1 0x7}
    alert_rule_test:
      - {alertname: RingwakeDamagedReplicas, eval_time: 4m}
      - alertname: RingwakeDamagedReplicas
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringwake, instance: a}
            exp_annotations:
              summary: "a has damage that no peer has repaired. Check its disk."
  - name: RingwakeWritesRefused, only where they are
    interval: 1m
    input_series:
      - {series: 'ringwake_writes_refused{job="ringwake",instance="a"}', values: 0x4 1x4}
      - {series: 'ringwake_writes_refused{job="ringwake",instance="b"}', values: 0x9}
    alert_rule_test:
      - {alertname: RingwakeWritesRefused, eval_time: 4m}
      - alertname: RingwakeWritesRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: ringwake, instance: a}
            exp_annotations:
              summary: "a has run out of disk space or file descriptors."
  - name: RingwakeDiskFilling, by its share
    interval: 1m
    input_series:
      - {series: 'ringwake_disk_free_bytes{job="ringwake",instance="a"}', values: 20-1x19}
      - {series: 'ringwake_disk_size_bytes{job="ringwake",instance="a"}', values: 100x19}
      - {series: 'ringwake_disk_free_bytes{job="ringwake",instance="b"}', values: 5x19}
      - {series: 'ringwake_disk_size_bytes{job="ringwake",instance="b"}', values: 10x19}
    alert_rule_test:
      - {alertname: RingwakeDiskFilling, eval_time: 10m}
      - alertname: RingwakeDiskFilling
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringwake, instance: a}
            exp_annotations:
              summary: "a has under a tenth of its disk left. Lower retention, or add space."
  - name: RingwakeSlowFlushes, a rare slow one passes
    interval: 1m
    input_series:
      - {series: 'ringwake_flush_duration_seconds_bucket{job="ringwake",instance="a",le="0.1"}', values: 0+950x15}
      - {series: 'ringwake_flush_duration_seconds_bucket{job="ringwake",instance="a",le="1"}', values: 0+1000x15}
      - {series: 'ringwake_flush_duration_seconds_bucket{job="ringwake",instance="a",le="+Inf"}', values: 0+1000x15}
      - {series: 'ringwake_flush_duration_seconds_bucket{job="ringwake",instance="b",le="0.1"}', values: 0+995x15}
      - {series: 'ringwake_flush_duration_seconds_bucket{job="ringwake",instance="b",le="1"}', values: 0+1000x15}
      - {series: 'ringwake_flush_duration_seconds_bucket{job="ringwake",instance="b",le="+Inf"}', values: 0+1000x15}
    alert_rule_test:
      - {alertname: RingwakeSlowFlushes, eval_time: 9m}
      - alertname: RingwakeSlowFlushes
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringwake, instance: a}
            exp_annotations:
              summary: "One flush in a hundred takes over 100 ms on a. Check its disk."
  - name: RingwakeConsumerFallingBehind, not while it catches up, or is close
    interval: 1m
    input_series:
      - {series: 'ringwake_consumer_lag_records{job="ringwake",instance="a",group="slow",topic="t"}', values: 20000+1000x20}
      - {series: 'ringwake_consumer_lag_records{job="ringwake",instance="a",group="gaining",topic="t"}', values: 90000-1000x20}
      - {series: 'ringwake_consumer_lag_records{job="ringwake",instance="a",group="close",topic="t"}', values: 0+10x20}
    alert_rule_test:
      - {alertname: RingwakeConsumerFallingBehind, eval_time: 14m}
      - alertname: RingwakeConsumerFallingBehind
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: ringwake, instance: a, group: slow, topic: t}
            exp_annotations:
              summary: "Group slow keeps falling further behind on t."
