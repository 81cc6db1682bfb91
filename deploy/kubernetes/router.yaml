# vllm-router finds the replicas by their label. Clients use the service `sluice`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sluice-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluice-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sluice-router}
subjects:
  - {kind: ServiceAccount, name: sluice-router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sluice-router
spec:
  # Each router learns for itself which replica has which prefix.
  replicas: 1
  selector:
    matchLabels: {app: sluice-router}
  template:
    metadata:
      labels: {app: sluice-router}
    spec:
      serviceAccountName: sluice-router
      containers:
        - name: router
          # Build it from deploy/Dockerfile.
          image: sluice-router
          args:
            - --service-discovery
            - --selector=app=sluice
            - --service-discovery-port=8000
            - --service-discovery-namespace=$(NAMESPACE)
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: sluice
spec:
  selector: {app: sluice-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
