# The node is also the VPN gateway of a subnet. Its IPsec policy covers every destination, and only that subnet's packets.
steps:
  - use: one-card
  - use: routed-pods
  - node: ip xfrm policy add src 172.30.0.0/24 dst 0.0.0.0/0 dir out tmpl src 10.0.0.1$N dst 10.0.0.1 proto esp mode tunnel
