# flannel's VXLAN back end, on a node whose FORWARD chain drops by default.
steps:
  - use: one-card
  - use: bridge mtu=1430
  - node: |
      ip link add flannel1 up address 02:00:00:00:f4:0$N type vxlan id 1 local 10.0.0.1$N dev eth0 dstport 8472 nolearning
      ip address add 10.1.$N.0/32 dev flannel1
      ip neighbour add 10.1.$PEER.0 dev flannel1 lladdr 02:00:00:00:f4:0$PEER
      ip route add 10.1.$PEER.0/24 via 10.1.$PEER.0 dev flannel1 onlink
      ip6 link add flannel-v6 up address 02:00:00:00:f6:0$N type vxlan id 1 local 10.0.0.1$N dev eth0 dstport 8472 nolearning
      ip6 address add 10.1.$N.0/32 dev flannel-v6
      ip6 neighbour add 10.1.$PEER.0 dev flannel-v6 lladdr 02:00:00:00:f6:0$PEER
      ip6 route add 10.1.$PEER.0/24 via 10.1.$PEER.0 dev flannel-v6 onlink
      bridge fdb add 02:00:00:00:f4:0$PEER dev flannel1 dst 10.0.0.1$PEER self permanent
      bridge fdb add 02:00:00:00:f6:0$PEER dev flannel-v6 dst fd00:a:0:0:0:0:0:$(printf %x 1$PEER) self permanent
      sysctl net.ipv4.conf.all.rp_filter=1
      iptables+ -P FORWARD DROP
      iptables+ -A FORWARD -s 10.1.0.0/16 -j ACCEPT
      iptables+ -A FORWARD -d 10.1.0.0/16 -j ACCEPT
      iptables+ -t nat -N FLANNEL-POSTRTG
      iptables+ -t nat -A POSTROUTING -j FLANNEL-POSTRTG
      iptables+ -t nat -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
      iptables+ -t nat -A FLANNEL-POSTRTG -s 10.1.$N.0/24 -d 10.1.0.0/16 -j RETURN
      iptables+ -t nat -A FLANNEL-POSTRTG -s 10.1.0.0/16 -d 10.1.$N.0/24 -j RETURN
      iptables+ -t nat -A FLANNEL-POSTRTG ! -s 10.1.0.0/16 -d 10.1.$N.0/24 -j RETURN
      iptables -t nat -A FLANNEL-POSTRTG -s 10.1.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE
      ip6tables -t nat -A FLANNEL-POSTRTG -s 10.1.0.0/16 ! -d ff00::/8 -j MASQUERADE
      iptables+ -t nat -A FLANNEL-POSTRTG ! -s 10.1.0.0/16 -d 10.1.0.0/16 -j MASQUERADE
