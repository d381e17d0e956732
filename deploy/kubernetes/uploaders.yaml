# Pictures are decoded on the CPU and encoded on the GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sightrank-uploader
  labels: { app.kubernetes.io/component: server }
spec:
  # An old pod stops first and hands over its GPU, so a rollout needs no spare one.
  strategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
  selector:
    matchLabels: { app: sightrank-uploader }
  template:
    metadata:
      labels: { app: sightrank-uploader }
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: sightrank-uploader }
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      containers:
        - name: sightrank
          image: sightrank-gpu
          args: [serve, --host, 0.0.0.0, --role, upload]
          env: [{ name: SIGHTRANK_ENCODER_THREADS, value: "4" }]
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
---
apiVersion: v1
kind: Service
metadata:
  name: sightrank-uploader
spec:
  selector: { app: sightrank-uploader }
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: sightrank-uploader
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: sightrank-uploader }
  minReplicas: 2
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sightrank-uploader
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: sightrank-uploader }
