# One server on the CPU, with a volume for its models. docs/production.md says how to apply it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: abreast-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi  # a model takes about twice its size: the download, and the packed weights
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: abreast
spec:
  replicas: 1
  strategy:
    type: Recreate  # the volume attaches to one node at a time
  progressDeadlineSeconds: 2100
  selector:
    matchLabels: {app: abreast}
  template:
    metadata:
      labels: {app: abreast}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 80  # more than preStop and --drain-seconds together
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: abreast
          image: registry.example.com/abreast:latest  # built from deploy/Dockerfile
          args: [smollm2, --log-format, json, --drain-seconds, "60"]
          env:
            - name: ABREAST_API_KEYS
              valueFrom:
                secretKeyRef: {name: abreast, key: api-keys}
          ports:
            - {name: http, containerPort: 8000}
          resources:  # the threads and the memory plan follow these limits
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:  # up to 30 minutes, to download and load the model
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop:  # the Service stops sending requests before the port closes
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: abreast-cache}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: abreast
spec:
  selector: {app: abreast}
  ports:
    - {name: http, port: 8000, targetPort: http}
