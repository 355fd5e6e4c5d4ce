# Multus: each pod has a second veth, on a bridge where the node has no address. The router is there too.
side_host: true
steps:
  - use: one-card
  - use: routed-pods
  - wire: |
      ip link add switch1 up type bridge mcast_snooping 0
      ip link add side up master switch1 type veth peer name eth0 netns @side
      ip link add router1 up master switch1 type veth peer name eth2 netns @router
  - use: card card=1 switch=switch1
  - router: |
      ip link set eth2 up
      ip+ address add 172.16.0.1/24 dev eth2
  - side: |
      ip link set eth0 up
      ip+ address add 172.16.0.100/24 dev eth0
      ip+ route add 0.0.0.0/0 via 172.16.0.1
  - node: |
      ip link add br1 up type bridge mcast_snooping 0
      ip link set eth1 master br1
      sysctl net.bridge.bridge-nf-call-iptables=1
      sysctl net.bridge.bridge-nf-call-ip6tables=1
      ip6tables -t mangle -I PREROUTING -i br1 -j ACCEPT
  - node per pod: ip link add second$ID up master br1 type veth peer name net1 netns @pod
  - pod: |
      ip link set net1 up
      ip+ address add 172.16.0.$ID/24 dev net1
