# This manifest has never been run. It is checked against Kubernetes' schema alone.
# It needs the image from the Dockerfile beside it, and a Secret `wakman` with the two keys below.
apiVersion: v1
kind: ConfigMap
metadata:
  name: wakman
data:
  settings.yaml: |
    mode: observe
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 2
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Otherwise a Service named vllm or wakman would set variables that look like theirs.
      enableServiceLinks: false
      # This covers the pause before SIGTERM, and then the drain of --shutdown-timeout.
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: vllm-wakman:0.36.0
          args: [Qwen/Qwen3-8B, --shutdown-timeout, "90"]
          env:
            - {name: WAKMAN_SETTINGS_FILE, value: /etc/wakman/settings.yaml}
            - {name: WAKMAN_ON_ERROR, value: stock}
            - {name: WAKMAN_RECORD, value: /var/lib/wakman/recording/traffic.rec}
            - {name: WAKMAN_RECORD_TOTAL_MIB, value: "2048"}
            - {name: WAKMAN_PREDICTOR, value: /var/lib/wakman/predictor.safetensors}
            - name: WAKMAN_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: wakman, key: admin-token}
            - name: WAKMAN_RECORD_KEY
              valueFrom:
                secretKeyRef: {name: wakman, key: record-key}
          lifecycle:
            # The Service stops sending requests here meanwhile, so that a refused one is retried
            # on another replica. This form needs Kubernetes 1.30 or later.
            preStop:
              sleep: {seconds: 10}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: "1"}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            # A file that is mounted with subPath never gets the ConfigMap's edits.
            - {name: settings, mountPath: /etc/wakman, readOnly: true}
            - {name: state, mountPath: /var/lib/wakman}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: settings
          configMap: {name: wakman}
        # This outlives a container's restart, but not its pod. Each data-parallel engine needs this much.
        - name: state
          emptyDir: {sizeLimit: 3Gi}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: {app: llm}
  ports:
    - {name: http, port: 8000, targetPort: http}
