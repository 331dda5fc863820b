apiVersion: apps/v1
kind: Deployment
metadata:
  name: duplex-worker
spec:  # the autoscaler sets `replicas`
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge would need a spare GPU
  selector:
    matchLabels: {app: duplex-worker}
  template:
    metadata:
      labels: {app: duplex-worker}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"  # it would not wait for the calls
    spec:
      # A worker that is told to stop exits when its last call ends. A year stands for no limit.
      terminationGracePeriodSeconds: 31536030  # longer than DUPLEX_GRACE_S
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}  # the image's user writes to /models
      enableServiceLinks: false  # or the `duplex` service would set DUPLEX_PORT
      containers:
        - name: duplex
          image: duplex
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: http, containerPort: 8998}
          envFrom:
            - secretRef: {name: duplex}
          env:
            - {name: DUPLEX_MODEL, value: nvidia/personaplex-7b-v1}
            - {name: DUPLEX_DEVICE, value: cuda}  # so a pod that cannot use its GPU stops, and says why
            - {name: DUPLEX_FRONTENDS, value: "3"}  # the CPUs below, less the core's. A pod sees all of its node's
            - {name: DUPLEX_GRACE_S, value: "31536000"}
          resources:
            # Parked calls take up to half of the memory that is free within the limit, so all of it is requested.
            limits: {nvidia.com/gpu: 1, memory: 24Gi}
            requests: {cpu: "4", memory: 24Gi}
          volumeMounts:
            - {name: models, mountPath: /models}  # the image's HF_HOME
          startupProbe:  # up to half an hour, for the first download
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:  # not /ready: a full worker is healthy, and must not hold up a rollout
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: duplex-models}
---
# The model is downloaded once, for all workers and all restarts.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: duplex-models
spec:
  accessModes: [ReadWriteMany]  # add a storageClassName if the default class cannot be shared among nodes
  resources:
    requests: {storage: 40Gi}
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
