# Replicas behind vllm-router. gateway.yaml and autoscaling.yaml need custom resources, so they are applied apart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - replicas.yaml
  - router.yaml
