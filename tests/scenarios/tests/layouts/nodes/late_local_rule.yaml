# The rule for the `local` table comes late, as on a host with VRFs.
steps:
  - use: one-card
  - use: routed-pods
  - node: |
      ip+ rule add priority 32765 lookup local
      ip+ rule delete priority 0
  - node-a per balancer: |
      ip address add $VIP/32 dev eth0
      ip6 address add $VIP/32 dev eth0 preferred_lft 0
balancers_in_subnet: true
