# Calico's default: IPIP by `tunl0`, which has no far end of its own and takes it from each route.
guest: true
ipv4_only: true
steps:
  - use: one-card
  - use: calico mtu=1480
  - node: |
      # Asking for a device of this kind loads the module, which makes `tunl0`.
      ip link add loader type ipip remote 192.0.2.1
      ip link delete loader
      ip link set tunl0 up mtu 1480
      ip address add 10.1.$N.1/32 dev tunl0
      ip route add 10.1.$PEER.0/24 via 10.0.0.1$PEER dev tunl0 proto bird onlink
      iptables -t nat -A POSTROUTING -o tunl0 -m addrtype ! --src-type LOCAL --limit-iface-out -m addrtype --src-type LOCAL -j MASQUERADE
