# Docker beside the CNI: a container behind a bridge of its own, with Docker's rules.
side_host: true
unanswered:
  # The bridge's ports have no hairpin mode, and Docker masquerades what its containers send.
  - side> >side
  - side> Local >far|>near
steps:
  - use: one-card
  - use: routed-pods
  - node-a: |
      ip link add docker0 up type bridge
      ip+ address add 172.16.0.1/24 dev docker0
      ip link add vethd up master docker0 type veth peer name eth0 netns @side
      sysctl net.bridge.bridge-nf-call-iptables=1
      sysctl net.bridge.bridge-nf-call-ip6tables=1
      iptables+ -t nat -A POSTROUTING -s 172.16.0.0/24 ! -o docker0 -j MASQUERADE
  - side: |
      ip link set eth0 up
      ip+ address add 172.16.0.100/24 dev eth0
      ip+ route add 0.0.0.0/0 via 172.16.0.1
  - node-b: ip+ route add 172.16.0.0/24 via 10.0.0.11
  - router: ip+ route add 172.16.0.0/24 via 10.0.0.11
  - neighbour: ip+ route add 172.16.0.0/24 via 10.0.0.11
