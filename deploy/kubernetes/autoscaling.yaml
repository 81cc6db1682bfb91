# For KEDA, with a Prometheus that scrapes the replicas and keeps their pods' labels.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: sluice
spec:
  scaleTargetRef: {name: sluice}
  # Only a running replica reports a queue, so there is no way back from none.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A replica that leaves takes its cache with it.
        scaleDown: {stabilizationWindowSeconds: 600}
  # Each threshold is for one replica, and the trigger that asks for more replicas wins.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(vllm:num_requests_waiting{app="sluice"})
        threshold: "4"
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(vllm:num_requests_running{app="sluice"})
        threshold: "16"
