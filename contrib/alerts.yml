# Prometheus alert rules for coordq. The thresholds are a start; set them to what your queues owe their users.
groups:
  - name: coordq-queues # from `coordq web`
    rules:
      - alert: CoordqStoreUnreachable
        expr: coordq_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The store does not answer. Run `coordq doctor`." }
      - alert: CoordqStoreFillingUp
        expr: coordq_store_used_bytes / coordq_store_quota_bytes > 0.55
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "etcd is {{ $value | humanizePercentage }} full, and publishing stops at 70%." }
      - alert: CoordqRootFillingUp
        expr: coordq_root_used_bytes / coordq_root_budget_bytes > 0.8
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The queues take {{ $value | humanizePercentage }} of the root's budget, at which publishing stops." }
      - alert: CoordqNoConsumer
        expr: >
          sum without (state) (coordq_queue_messages{state=~"ready|running|retrying"}) > 0
          and coordq_queue_consumers == 0 and coordq_queue_paused == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.queue }} has work and no consumer." }
      - alert: CoordqFallingBehind
        expr: coordq_queue_oldest_ready_seconds > 900 and coordq_queue_paused == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "A message of {{ $labels.queue }} has been ready for {{ $value | humanizeDuration }}." }
      - alert: CoordqQueueFull
        expr: coordq_queue_full == 1
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.queue }} refuses new messages." }
      - alert: CoordqKeysBlocked
        expr: coordq_queue_blocked_keys > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Dead messages block {{ $value }} keys of {{ $labels.queue }}." }
      - alert: CoordqDeadMessages
        expr: coordq_queue_messages{state="dead"} > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.queue }} has {{ $value }} dead messages." }

  - name: coordq-workers # from `coordq work --listen`, or a program with a recorder
    rules:
      - alert: CoordqAttemptsFailing
        expr: >
          sum by (queue) (rate(coordq_failed_total[10m]))
          / sum by (queue) (rate(coordq_failed_total[10m]) + rate(coordq_completed_total[10m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of the attempts on {{ $labels.queue }} fail." }
      - alert: CoordqClientDisconnected
        expr: coordq_clients{state="disconnected"} > 0
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is out of touch with the store." }
      - alert: CoordqSlowCommits
        expr: histogram_quantile(0.99, sum by (le) (rate(coordq_commit_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "One transaction in a hundred takes over half a second." }
