# The volume holds spec.toml with the files that it names, and the log that the job builds.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sightrank-training
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: sightrank-daily
spec:
  schedule: "45 0 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # the gate would only refuse the same rows again
      activeDeadlineSeconds: 72000
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
            seccompProfile: { type: RuntimeDefault }
          tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
          containers:
            - name: sightrank
              image: sightrank-training
              command:
                - sh
                - -c
                - |
                  sightrank events build --out "$PWD/log" &&
                    sightrank train spec.toml --warm-start --set data.log="$PWD/log"
                  status=$?
                  sightrank prune && exit $status
              envFrom:
                - configMapRef: { name: sightrank }
                - secretRef: { name: sightrank }
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { memory: 16Gi, nvidia.com/gpu: 1 }
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              volumeMounts: [{ name: data, mountPath: /data }]
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: sightrank-training }
