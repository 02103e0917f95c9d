# One model across four GPUs of a node. Its download outlasts the pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hanzo-engine-gpus
spec:
  serviceName: hanzo-engine-gpus
  selector:
    matchLabels: {app: hanzo-engine-gpus}
  template:
    metadata:
      labels: {app: hanzo-engine-gpus}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 120
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: engine
          image: hanzo-engine:cuda
          args: [serve, -m, HuggingFaceTB/SmolLM2-1.7B-Instruct, --isq, "8", --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hanzo-engine, key: hf-token, optional: true}
            - {name: HANZO_ENGINE_LOCAL_WORLD_SIZE, value: "4"}
          resources:
            limits: {nvidia.com/gpu: "4", memory: 64Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # A model has an hour to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: models, mountPath: /root/.cache/huggingface}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: hanzo-engine-gpus
spec:
  clusterIP: None
  selector: {app: hanzo-engine-gpus}
  ports:
    - {name: http, port: 8000, targetPort: http}
