# kube-vip: each load balancer address is a /32 on the uplink of node a.
balancers_in_subnet: true
steps:
  - use: one-card
  - use: routed-pods
  - node-a per balancer: |
      ip address add $VIP/32 dev eth0
      ip6 address add $VIP/32 dev eth0 preferred_lft 0
