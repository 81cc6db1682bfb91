apiVersion: apps/v1
kind: Deployment
metadata:
  name: sluice
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: sluice}
  template:
    metadata:
      labels: {app: sluice}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The sleep below, the shutdown timeout, and a little more.
      terminationGracePeriodSeconds: 140
      containers:
        - name: sluice
          # Build it from the Dockerfile, and push it where the cluster can pull it.
          image: sluice
          args:
            - Qwen/Qwen3-0.6B
            - --shutdown-timeout=120
            - --disable-access-log-for-endpoints=/health,/metrics
          ports:
            - {name: http, containerPort: 8000}
          # The thread count and the cache's size follow from these limits.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          # /health fails while the model downloads and loads, which may take half an hour here.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # A busy server passes. One that has work and has not advanced for ten minutes does not.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # From SIGTERM on, new requests get 503. This gives a gateway that does not retry time to look away.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: models, mountPath: /root/.cache/huggingface}
      volumes:
        - {name: models, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sluice
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sluice}
