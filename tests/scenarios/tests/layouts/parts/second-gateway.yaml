# A second card, whose subnet has a gateway of its own in table 100. The outside reaches that subnet by the router.
- wire: |
    ip link add switch1 up type bridge mcast_snooping 0
    ip link add router1 up master switch1 type veth peer name eth2 netns @router
- use: card card=1 switch=switch1
- router: |
    ip link set eth2 up
    ip+ address add 172.16.0.1/24 dev eth2
- node: |
    ip+ address add 172.16.0.1$N/24 dev eth1
    ip+ route add 172.16.0.0/24 dev eth1 table 100
    ip+ route add 0.0.0.0/0 via 172.16.0.1 table 100
    ip+ route add throw 10.1.0.0/16 table 100
    ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER
    sysctl net.ipv4.conf.all.rp_filter=2
