# As `source_routing`, and the second card has the smaller MTU.
second_addresses: [172.16.0.11, 172.16.0.12]
other_source:
  # A program's IPv6 lookup ends at a `throw` route, so the stack routes these, from the Node's address.
  - node-a> nodeport-a2 >near tcp6|udp6
steps:
  - use: one-card
  - use: second-gateway
  - use: ptp mtu=1500
  - node: ip+ rule add priority 100 from 172.16.0.1$N lookup 100
  - node: ip link set eth1 mtu 1400
  - router: ip link set eth2 mtu 1400
