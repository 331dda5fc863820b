# Takes calls from Twilio. Add DUPLEX_TWILIO_AUTH_TOKEN to the secret `duplex`, and give the host a certificate:
#   kubectl create secret tls duplex-tls --cert=... --key=...
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [ingress.yaml]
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
                  - {name: DUPLEX_PUBLIC_URL, value: "https://HOST"}  # the ingress's host is filled in
                  - name: DUPLEX_TWILIO_AUTH_TOKEN  # without it a pod does not start, and says why
                    valueFrom:
                      secretKeyRef: {name: duplex, key: DUPLEX_TWILIO_AUTH_TOKEN}
replacements:
  - source: {kind: Ingress, name: duplex, fieldPath: spec.rules.0.host}
    targets:
      - select: {kind: Ingress, name: duplex}
        fieldPaths: [spec.tls.0.hosts.0]
      - select: {kind: Deployment, name: duplex-worker}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=DUPLEX_PUBLIC_URL].value"]
        options: {delimiter: "//", index: 1}
