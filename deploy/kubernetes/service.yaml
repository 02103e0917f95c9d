apiVersion: v1
kind: Service
metadata:
  name: hanzo-engine
spec:
  selector: {app: hanzo-engine}
  ports:
    - {name: http, port: 8000, targetPort: http}
