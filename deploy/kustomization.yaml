# kubectl create secret generic duplex --from-literal=DUPLEX_API_KEY=... --from-literal=HF_TOKEN=...
# kubectl apply -k deploy
resources: [workers.yaml, proxy.yaml, autoscaler.yaml]
components: []  # any of phone, agent and webrtc: see docs/deploying.md
configMapGenerator:
  - name: duplex-proxy
    files: [haproxy.cfg]
images:
  - name: duplex
    newName: registry.example.com/duplex  # where you pushed the image
