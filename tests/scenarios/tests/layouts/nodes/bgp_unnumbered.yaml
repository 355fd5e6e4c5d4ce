# BGP unnumbered: the node's address is on `lo`, and routes of both families have link-local IPv6 next hops.
other_source:
  # The card has no IPv6 address. netfilter borrows that of a pod's veth, and the agent the Node's.
  - ">far tcp6|udp6|bulk6"
  - ">near tcp6|udp6|bulk6 nodeport-b"
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - router: |
      ip6 address add fe80::1/64 dev eth0
      ip+ route replace 10.96.0.0/24 via inet6 fe80::ff:fe00:1 dev eth0
      ip+ route replace 203.0.113.0/24 via inet6 fe80::ff:fe00:1 dev eth0
  - router per node: |
      ip+ route add 10.0.0.1$N/32 via inet6 fe80::ff:fe00:$N dev eth0
      ip+ route add 10.1.$N.0/24 via inet6 fe80::ff:fe00:$N dev eth0
  - use: all-by-router
  - node: |
      ip address add 10.0.0.1$N/32 dev lo
      ip6 address add 10.0.0.1$N/32 dev lo
      ip+ route add 0.0.0.0/0 via inet6 fe80::1 dev eth0 src 10.0.0.1$N
  - use: ptp mtu=1500
