# Has `agent` in agent.py take every call. Changing the file and applying again rolls it out, and cuts no call.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: duplex-agent
    files: [agent.py]  # and any files that it imports or reads, up to 1 MiB in all
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: duplex-worker}
      spec:
        template:
          spec:
            containers:
              - name: duplex
                env:
                  - {name: DUPLEX_AGENT, value: "/agent/agent.py:agent"}
                volumeMounts:
                  - {name: agent, mountPath: /agent, readOnly: true}
            volumes:
              - name: agent
                configMap: {name: duplex-agent}
