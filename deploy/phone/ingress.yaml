apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: duplex
spec:  # add an ingressClassName if the cluster has no default
  rules:
    - host: voice.example.com  # yours. It is copied to the other places that need it
      http:
        paths:
          - path: /v1/twilio  # only what Twilio signs is made public. With / the page and the other routes are too
            pathType: Prefix
            backend:
              service: {name: duplex, port: {name: http}}
  tls:
    - {hosts: [HOST], secretName: duplex-tls}
