# Written after each change. A witness gets its answer only once its node's agent has seen the newest
# object of every kind, and the newest veth. Each kind arrives in order, so the change is then in force too.
# $TURN and $PORT differ from one use to the next.
namespaces:
  barrier: {turn: "$TURN"}
pods:
  barrier/beacon-a: {node: a}
  barrier/beacon-b: {node: b}
  barrier/witness-a: {node: a, number: 25$TURN}
  barrier/witness-b: {node: b, number: 25$TURN}
services:
  barrier/a: {type: LoadBalancer, balancer: 24$TURN, ports: ["80:$PORT/udp"], backends: [barrier/beacon-a]}
  barrier/b: {type: LoadBalancer, balancer: 25$TURN, ports: ["80:$PORT/udp"], backends: [barrier/beacon-b]}
policies:
  barrier/beacons:
    podSelector: {matchExpressions: [{key: name, operator: In, values: [beacon-a, beacon-b]}]}
    ingress:
      - from: [{namespaceSelector: {matchLabels: {turn: "$TURN"}}}]
        ports: [{protocol: UDP, port: $PORT}]
expect:
  - barrier/witness-a -> barrier/a@lb:80/udp = barrier/beacon-a:$PORT
  - barrier/witness-b -> barrier/b@lb:80/udp = barrier/beacon-b:$PORT
