# Defaults. docs/settings.md describes each one.
dtf:
  start-timeout: 180s
  max-nodes: 256
  local-workers: null
  local-processes: true
  node:
    min-memory: 128MiB
    start-method: null
    threads: null
    xla: true
  network:
    interface: null
    ports: null
    connect-timeout: 10s
  feed:
    queue-bytes: 128MiB
    cache-bytes: null
    max-categories: 1000
    max-ids: 10000000
  read:
    max-record-bytes: 16MiB
  images:
    max-pixels: 50000000
    skip-unreadable: false
  tables:
    local-bytes: 64MiB
  recovery:
    max-restarts: 3
    checkpoint-interval: 30s
    keep-checkpoints: 2
    node-timeout: 20s
  runs:
    kept-bytes: 256MiB
    directory: null
  progress: true
