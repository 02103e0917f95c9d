apiVersion: apps/v1
kind: Deployment
metadata:
  name: hanzo-engine
spec:
  selector:
    matchLabels: {app: hanzo-engine}
  template:
    metadata:
      labels: {app: hanzo-engine}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 120
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: engine
          image: hanzo-engine
          args: [serve, -m, HuggingFaceTB/SmolLM2-1.7B-Instruct, --isq, "8", --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hanzo-engine, key: hf-token, optional: true}
          resources:
            limits: {cpu: "4", memory: 8Gi}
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
      volumes:
        - {name: models, emptyDir: {}}
