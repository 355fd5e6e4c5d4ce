# MetalLB in layer 2 mode: node a announces addresses of the nodes' subnet that are on no interface.
balancers_in_subnet: true
steps:
  - use: one-card
  - use: routed-pods
  # What the speaker's answers leave behind. A node hears no answer from its own speaker.
  - router per balancer: ip+ neighbour add $VIP dev eth0 lladdr 02:00:00:00:00:01
  - neighbour per balancer: ip+ neighbour add $VIP dev eth0 lladdr 02:00:00:00:00:01
  - node-b per balancer: ip+ neighbour add $VIP dev eth0 lladdr 02:00:00:00:00:01
