# A hypervisor: the node's address is on a bridge, whose port is the card. Netfilter sees what is bridged.
# br_netfilter bridges a request whose backend is beyond the same bridge, and no port sends a frame back.
unanswered:
  - distant>|neighbour> balancer|clusterip|external|nodeport-a >far|>node-b|>distant|>neighbour
  - far>|node-b> nodeport-a
  - client>|near>|node-a>|distant>|neighbour> nodeport-b >near|>node-a|>distant|>neighbour
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - node: |
      ip link add br0 up address 02:00:00:00:00:0$N type bridge mcast_snooping 0
      ip link set eth0 master br0
      sysctl net.bridge.bridge-nf-call-iptables=1
      sysctl net.bridge.bridge-nf-call-ip6tables=1
  - use: address device=br0
  - use: routed-pods
