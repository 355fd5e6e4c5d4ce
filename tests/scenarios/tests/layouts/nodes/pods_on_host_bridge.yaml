# One bridge holds the card, the node's address and the pods.
unanswered:
  # br_netfilter bridges a request whose backend is beyond the same bridge, and the card sends no frame back.
  - distant>|neighbour> balancer|clusterip|external|nodeport-a >far|>node-b|>distant|>neighbour
  - far>|node-b> nodeport-a
  - client>|near>|node-a>|distant>|neighbour> nodeport-b >near|>node-a|>distant|>neighbour
other_source:
  # On `lo`, netfilter masquerades to the first IPv4 address of the oldest device, and the agent to the Node's.
  - node-a> >node-a
  - node-b> >node-b
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - use: bridge mtu=1500
  - node: ip link set eth0 master cni0
  - use: address device=cni0
  - node: |
      ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER
      iptables+ -t nat -A POSTROUTING -s 10.1.$N.0/24 ! -d 10.1.0.0/16 -m addrtype ! --dst-type MULTICAST -j MASQUERADE
