# Calico with VXLAN: one device for each family, with an address from the node's block.
steps:
  - use: one-card
  - use: calico mtu=1430
  - node: |
      ip link add vxlan.calico up address 66:00:00:00:04:0$N type vxlan id 4096 local 10.0.0.1$N dev eth0 dstport 4789 nolearning
      ip address add 10.1.$N.1/32 dev vxlan.calico
      ip neighbour add 10.1.$PEER.1 dev vxlan.calico lladdr 66:00:00:00:04:0$PEER
      ip route add 10.1.$PEER.0/24 via 10.1.$PEER.1 dev vxlan.calico onlink
      ip6 link add vxlan-v6.calico up address 66:00:00:00:06:0$N type vxlan id 4096 local 10.0.0.1$N dev eth0 dstport 4789 nolearning
      ip6 address add 10.1.$N.1/32 dev vxlan-v6.calico
      ip6 neighbour add 10.1.$PEER.1 dev vxlan-v6.calico lladdr 66:00:00:00:06:0$PEER
      ip6 route add 10.1.$PEER.0/24 via 10.1.$PEER.1 dev vxlan-v6.calico onlink
      bridge fdb add 66:00:00:00:04:0$PEER dev vxlan.calico dst 10.0.0.1$PEER self permanent
      bridge fdb add 66:00:00:00:06:0$PEER dev vxlan-v6.calico dst fd00:a:0:0:0:0:0:$(printf %x 1$PEER) self permanent
      iptables -t nat -A POSTROUTING -o vxlan.calico -m addrtype ! --src-type LOCAL --limit-iface-out -m addrtype --src-type LOCAL -j MASQUERADE
      ip6tables -t nat -A POSTROUTING -o vxlan-v6.calico -m addrtype ! --src-type LOCAL --limit-iface-out -m addrtype --src-type LOCAL -j MASQUERADE
