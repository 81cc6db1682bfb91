# In place of router.yaml, for a cluster with the Gateway API's inference extension. It expects a Gateway named
# inference-gateway, and an endpoint picker for this pool behind the service sluice-epp.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: sluice
spec:
  selector:
    matchLabels: {app: sluice}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: sluice-epp
    port: {number: 9002}
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: sluice
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: sluice}
      # No limit, since a stream can last for many minutes.
      timeouts: {request: 0s}
