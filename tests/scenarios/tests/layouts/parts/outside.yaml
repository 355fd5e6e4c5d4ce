# A switch, with a router and a neighbour on it, and a distant host behind the router.
# They reach Service addresses by way of node a.
- wire: |
    sysctl net.ipv6.conf.default.disable_ipv6=1
    ip link add switch0 up type bridge mcast_snooping 0
    ip link add router up master switch0 type veth peer name eth0 netns @router
    ip link add neighbour up master switch0 type veth peer name eth0 netns @neighbour
- router: |
    ip link set eth0 up
    ip link add eth1 up type veth peer name eth0 netns @distant
    ip+ address add 10.0.0.1/24 dev eth0
    ip+ address add 198.51.100.1/24 dev eth1
    ip+ route add 10.96.0.0/24 via 10.0.0.11
    ip+ route add 203.0.113.0/24 via 10.0.0.11
    ip+ route add blackhole 0.0.0.0/0
- neighbour: |
    ip link set eth0 up
    ip+ address add 10.0.0.100/24 dev eth0
    ip+ route add 10.96.0.0/24 via 10.0.0.11
    ip+ route add 203.0.113.0/24 via 10.0.0.11
    ip+ route add 0.0.0.0/0 via 10.0.0.1
- distant: |
    ip link set eth0 up
    ip+ address add 198.51.100.100/24 dev eth0
    ip+ route add 0.0.0.0/0 via 198.51.100.1
