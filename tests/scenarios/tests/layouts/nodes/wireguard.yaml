# An overlay on WireGuard, as flannel's back end makes it. A peer takes only sources of the other's pod range.
guest: true
encrypted: true
steps:
  - use: one-card
  - use: eavesdropper protocol=udp
  - use: ptp mtu=1420
  - use: strict
  - node: wg genkey | tee private-$N | wg pubkey > public-$N
  - node: |
      ip link add wg0 up mtu 1420 type wireguard
      ip+ address add 10.1.$N.0/32 dev wg0
      ip+ route add 10.1.$PEER.0/24 dev wg0
      wg set wg0 listen-port 51820 private-key private-$N
      wg set wg0 peer $(cat public-$PEER) endpoint 10.0.0.1$PEER:51820 allowed-ips 10.1.$PEER.0/24,fd00:a:0:1:0:$PEER::/96
