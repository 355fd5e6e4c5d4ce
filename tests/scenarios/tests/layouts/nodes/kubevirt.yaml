# KubeVirt's bridge binding on flannel's kind of bridge: each pod's address has moved from its veth to a VM behind it.
no_host_routing: true
steps:
  - use: one-card
  - use: bridge mtu=1500
  - use: strict
  - node: |
      ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER
      iptables+ -t nat -A POSTROUTING -s 10.1.0.0/16 ! -d 10.1.0.0/16 -j MASQUERADE
  - pod: ip link set eth0 netns @launcher$ID name eth0-nic
  - launcher$ID per pod: |
      sysctl net.ipv6.conf.all.disable_ipv6=1
      ip link add k6t-eth0 up type bridge mcast_snooping 0
      ip link set eth0-nic up master k6t-eth0
      ip link set eth0-nic type bridge_slave learning off
      ip link add tap0 up master k6t-eth0 type veth peer name eth0 netns @pod
      # KubeVirt parks the address on a dummy device, which not every kernel has.
      ip link add eth0 type bridge
      sysctl net.ipv4.conf.all.arp_ignore=1
      sysctl net.ipv6.conf.eth0.disable_ipv6=0
      ip+ address add $POD/24 dev eth0
  - pod: |
      ip link set eth0 up
      ip+ address add $POD/24 dev eth0
      ip+ route add 0.0.0.0/0 via 10.1.$N.1
