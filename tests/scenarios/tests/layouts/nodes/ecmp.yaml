# The node's address is on `lo`, and BGP announces it. The default route has two gateways, and names that source.
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - router: |
      ip+ address add 172.17.0.1/24 dev eth0
      ip+ address add 172.17.0.2/24 dev eth0
  - router per node: |
      ip+ route add 10.0.0.1$N/32 via 172.17.0.1$N
      ip+ route add 10.1.$N.0/24 via 172.17.0.1$N
  - router: |
      ip+ route replace 10.96.0.0/24 via 172.17.0.11
      ip+ route replace 203.0.113.0/24 via 172.17.0.11
  - use: all-by-router
  - node: |
      ip+ address add 10.0.0.1$N/32 dev lo
      ip+ address add 172.17.0.1$N/24 dev eth0
      ip+ route add 0.0.0.0/0 src 10.0.0.1$N nexthop via 172.17.0.1 nexthop via 172.17.0.2
      sysctl net.ipv4.fib_multipath_hash_policy=1
      sysctl net.ipv6.fib_multipath_hash_policy=1
  - use: ptp mtu=1500
  - use: strict
