# The rules of a VPN that takes all unmarked traffic, as wg-quick's are. Here its table leads to a second gateway.
other_source:
  # A program's IPv6 lookup ends at a suppressed route, so the stack routes these, from the Node's address.
  - node-a> balancer|clusterip|external|nodeport-a >distant bulk6|tcp6|udp6
no_host_routing: true
steps:
  - use: one-card
  - use: second-gateway
  - use: ptp mtu=1500
  - node: |
      ip+ rule add priority 89 not fwmark 0xca6c lookup 100
      ip+ rule add priority 88 lookup main suppress_prefixlength 0
