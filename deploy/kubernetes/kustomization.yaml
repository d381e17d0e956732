# Set the images and the bucket here, and make the Secret `sightrank` as docs/operations.md shows.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [scorers.yaml, uploaders.yaml, ingress.yaml, daily.yaml]
patches:
  - path: server.patch.yaml
    target: { kind: Deployment, labelSelector: app.kubernetes.io/component=server }
images:
  - { name: sightrank-cpu, newName: registry.example.com/sightrank, newTag: 0.1.0-cpu }
  - { name: sightrank-gpu, newName: registry.example.com/sightrank, newTag: 0.1.0-gpu }
  - { name: sightrank-training, newName: registry.example.com/sightrank, newTag: 0.1.0-training }
configMapGenerator:
  - name: sightrank
    literals:
      - SIGHTRANK_STORAGE_URL=s3://your-bucket/sightrank
      - SIGHTRANK_DRAIN_SECONDS=10
      - AWS_REGION=us-east-1
