# Untried: this has not been applied to a cluster. See docs/hosts.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: paceline
spec:
  entrypoint: >-
    paceline serve HuggingFaceTB/SmolLM2-1.7B-Instruct
    --host 0.0.0.0 --ray-address auto --replicas 2 -pp 2 --threads 4
  backoffLimit: 10  # the gateway ends if it finds too few workers at its start
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head runs the gateway, and no ranks
      template:
        metadata:
          labels: {app: paceline, part: gateway}
        spec:
          containers:
            - name: head
              image: paceline:0.1.0
              env:
                - name: PACELINE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: paceline, key: api-key}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: stages
        replicas: 5  # one a stage, and a spare
        minReplicas: 5
        maxReplicas: 5
        rayStartParams: {}
        template:
          metadata:
            labels: {app: paceline}
          spec:
            containers:
              - name: worker
                image: paceline:0.1.0
                resources:
                  limits: {cpu: "4", memory: 12Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: paceline
spec:
  selector: {app: paceline, part: gateway}
  ports:
    - port: 8000
---
# Traffic between ranks is not encrypted, so only the cluster's own pods may reach its ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline
spec:
  podSelector:
    matchLabels: {app: paceline}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: paceline}
    - ports:
        - port: 8000  # needs the API key
        - port: 8265  # KubeRay submits the job here, with Ray's token
