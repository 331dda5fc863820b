apiVersion: apps/v1
kind: Deployment
metadata:
  name: duplex-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge would need a spare GPU
  selector:
    matchLabels: {app: duplex-worker}
  template:
    metadata:
      labels: {app: duplex-worker}
    spec:
      terminationGracePeriodSeconds: 630  # longer than DUPLEX_GRACE_S
      enableServiceLinks: false  # or the `duplex` service would set DUPLEX_PORT
      containers:
        - name: duplex
          image: duplex
          ports:
            - {name: http, containerPort: 8998}
          envFrom:
            - secretRef: {name: duplex}
          env:
            - {name: DUPLEX_MODEL, value: nvidia/personaplex-7b-v1}
            - {name: DUPLEX_GRACE_S, value: "600"}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 128Gi}
            requests: {cpu: "4"}
          startupProbe:  # up to half an hour, for the download
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:  # not /ready: a full worker is healthy, and must not hold up a rollout
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
---
# HAProxy checks /ready itself. It must keep the address of a draining worker, so that calls can resume there.
apiVersion: v1
kind: Service
metadata:
  name: duplex-workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: duplex-worker}
  ports:
    - {name: http, port: 8998}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: duplex-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: duplex-worker}
