# Add your host, TLS and ingress class, and allow bodies of 33 MiB. Probes and metrics stay inside.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: sightrank
spec:
  rules:
    - host: sightrank.example.com
      http:
        paths:
          - path: /v1/ads
            pathType: Prefix
            backend:
              service: { name: sightrank-uploader, port: { name: http } }
          - path: /v1
            pathType: Prefix
            backend:
              service: { name: sightrank-scorer, port: { name: http } }
          # The console and the API's documentation.
          - path: /
            pathType: Exact
            backend:
              service: { name: sightrank-scorer, port: { name: http } }
          - path: /console
            pathType: Prefix
            backend:
              service: { name: sightrank-scorer, port: { name: http } }
          - path: /docs
            pathType: Exact
            backend:
              service: { name: sightrank-scorer, port: { name: http } }
          - path: /openapi.json
            pathType: ImplementationSpecific # ingress-nginx allows no dot in the other types
            backend:
              service: { name: sightrank-scorer, port: { name: http } }
