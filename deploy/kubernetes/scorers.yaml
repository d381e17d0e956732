# One worker, its joiner and one core each. There is no CPU limit, since throttling shows in the p99.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sightrank-scorer
  labels: { app.kubernetes.io/component: server }
spec:
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: sightrank-scorer }
  template:
    metadata:
      labels: { app: sightrank-scorer }
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: sightrank-scorer }
      containers:
        - name: sightrank
          image: sightrank-cpu
          args: [serve, --host, 0.0.0.0, --role, score]
          resources:
            requests: { cpu: "1", memory: 2560Mi }
            limits: { memory: 2560Mi }
---
apiVersion: v1
kind: Service
metadata:
  name: sightrank-scorer
spec:
  selector: { app: sightrank-scorer }
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: sightrank-scorer
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: sightrank-scorer }
  minReplicas: 3
  maxReplicas: 30
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sightrank-scorer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: sightrank-scorer }
