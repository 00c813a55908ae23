"""The gateway's side of its replicas: processes, requests and their records."""
