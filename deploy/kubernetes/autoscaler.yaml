# It needs Prometheus, and an adapter that offers its metrics to Kubernetes.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: hanzo-engine
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: hanzo-engine}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: engine_requests_in_flight}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
