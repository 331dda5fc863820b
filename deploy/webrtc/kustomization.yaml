# WebRTC's audio goes straight to a worker over UDP, so each takes its node's network. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: duplex-worker}
      spec:
        template:
          spec:
            hostNetwork: true
            dnsPolicy: ClusterFirstWithHostNet
            containers:
              - name: duplex
                env:
                  - name: DUPLEX_ICE_SERVER  # stun:HOST:3478, from which a node learns its public address
                    valueFrom:
                      secretKeyRef: {name: duplex, key: DUPLEX_ICE_SERVER}
