# Each pod is isolated in the direction of its replies, so an entry that is lost at any hook loses a packet.
pods:
  local-pod: {node: a, labels: {role: backend}}
  remote-pod: {node: b, labels: {role: backend}}
$CLIENTS
services:
  local: {type: NodePort, ports: $PORTS, backends: [local-pod]}
  remote: {type: NodePort, ports: $PORTS, backends: [remote-pod]}
policies:
  backends:
    podSelector: {matchLabels: {role: backend}}
    policyTypes: [Ingress, Egress]
    ingress: [{ports: [{protocol: TCP}, {protocol: UDP}]}]
  clients:
    podSelector: {matchLabels: {role: client}}
    policyTypes: [Ingress]
