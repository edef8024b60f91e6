groups:
  - name: wakman
    rules:
      - alert: WakmanFellBack
        expr: wakman_mode{mode="fallback"} == 1
        labels: {severity: warning}
        annotations:
          summary: wakman met a fault, and eviction is stock until the next start.
          description: Requests are unaffected. The server's log has the cause.
      - alert: WakmanLeftStock
        expr: >
          (wakman_mode{mode="observing"} == 1
          and ignoring (mode, wanted_mode) wakman_wanted_mode{wanted_mode="manage"} == 1)
          or (wakman_mode{mode="stock"} == 1
          unless ignoring (mode, wanted_mode) wakman_wanted_mode{wanted_mode="off"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: wakman cannot do on this model or set-up what it was asked to.
          description: The server's log and the route's `reason` have the cause.
      - alert: WakmanAbsent
        # If some of your vLLM servers should run without wakman, add a selector that omits them.
        expr: >
          count by (job, instance, model_name) (vllm:num_requests_running)
          unless on (job, instance) wakman_mode
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A vLLM server gives none of wakman's metrics.
          description: It has lost --scheduler-cls, or needs --middleware wakman.vllm.Routes.
      - alert: WakmanSettingsFileBad
        expr: wakman_settings_file_bad == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The settings file cannot be used, so the last good settings hold.
          description: The server's log has the cause. After a restart it would only observe.
      - alert: WakmanCostsPrefill
        # Where nearly everything hits, under a point of hit rate can double the prefill.
        # Prefill is in modelled seconds with WAKMAN_COSTS, and else in tokens, where no CPU tier
        # could have loaded them. The floors keep an idle server quiet.
        expr: >
          ((rate(wakman_modelled_lru_prefill_seconds_saved_total[30m])
          - rate(wakman_modelled_prefill_seconds_saved_total[30m]) > 0.001)
          / rate(wakman_modelled_prefill_seconds_total[30m]) > 0.1
          or ((rate(wakman_lru_hit_tokens_total[30m])
          - rate(wakman_compared_hit_tokens_total[30m]) > 10)
          / (rate(wakman_compared_prompt_tokens_total[30m])
          - rate(wakman_compared_hit_tokens_total[30m])) > 0.1
          unless wakman_modelled_prefill_seconds_total unless wakman_cpu_hit_tokens_total))
          and ignoring (mode) wakman_mode{mode="managing"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Stock LRU would have spared over a tenth of the prefill.
          description: Check whether a policy is pinned. If none is, set the mode to observe.
      - alert: WakmanBehindLru
        expr: >
          (rate(wakman_lru_hit_tokens_total[30m]) - rate(wakman_compared_hit_tokens_total[30m]))
          / rate(wakman_compared_prompt_tokens_total[30m]) > 0.01
          and on (instance, engine) wakman_mode{mode="managing"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hit rate has been more than a point behind LRU's.
          description: Check whether a policy is pinned, since the guard leaves a pin alone.
      - alert: WakmanGuardKeepsTripping
        expr: increase(wakman_guard_trips_total[2h]) > 2
        labels: {severity: warning}
        annotations:
          summary: The guard keeps returning to LRU, so the selector does not suit this traffic.
      - alert: WakmanThrashing
        expr: wakman_thrashing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests queue while the server computes again what it had cached.
          description: Admission could spare that work. The server's log says how to turn it on.
      - alert: WakmanHoldingLong
        expr: wakman_longest_hold_seconds > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Requests are being held for over two minutes.
          description: Add capacity. wakman_demand says how much, and wakman_holds why they wait.
      - alert: WakmanClientsLeaving
        expr: >
          (sum without (cause) (rate(wakman_refused_requests_total[10m]))
          + rate(wakman_abandoned_requests_total[10m]))
          > 0.02 * rate(wakman_requests_total[10m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Held requests are being refused, or their clients are hanging up.
          description: Add capacity. If they hang up, set WAKMAN_DEADLINE to your proxy's timeout.
      - alert: WakmanShedding
        expr: rate(wakman_shed_requests_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The shadows cannot keep up, so the guard is paused.
          description: Give the engine more CPU, or fewer arms.
      - alert: WakmanRecordingStopped
        expr: wakman_recording_stopped == 1
        labels: {severity: info}
        annotations:
          summary: The recording reached its limit, or could not be written.
      - alert: WakmanPinned
        expr: wakman_pinned == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: A policy has been pinned for a day.
