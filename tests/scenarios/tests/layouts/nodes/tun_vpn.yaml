# A VPN on a tun device, as Tailscale's: a small MTU, no Ethernet header, and routes in a table of its own.
side_host: true
second_addresses: [172.16.0.11, 172.16.0.12]
tuns:
  vpn1: [node-a, side]
  vpn2: [node-b, side]
other_source:
  # On `lo`, netfilter masquerades to the address of the oldest device, and the agent to the Node's.
  - node-a> >node-a
  - node-b> >node-b
steps:
  - use: one-card
  - use: routed-pods
  - node: |
      ip link set vpn$N up mtu 1280
      ip+ address add 172.16.0.1$N/32 dev vpn$N
      ip+ route add 172.16.0.100/32 dev vpn$N table 52
      ip+ route add 172.16.0.1$PEER/32 via 10.0.0.1$PEER table 52
      ip+ rule add priority 5270 lookup 52
  - side per node: |
      ip link set vpn$N up mtu 1280
      ip+ address add 172.16.0.100/32 dev vpn$N
      ip+ route add 172.16.0.1$N/32 dev vpn$N
      ip+ route add 10.0.0.1$N/32 dev vpn$N
  - side: ip+ route add 0.0.0.0/0 dev vpn1
  - router per node: ip+ route add 172.16.0.1$N/32 via 10.0.0.1$N
  - neighbour per node: ip+ route add 172.16.0.1$N/32 via 10.0.0.1$N
