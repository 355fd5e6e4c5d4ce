# A host on a second subnet, plugged into $switch. The nodes have addresses there on $device.
# Each outside host reaches a node's other address by way of that node.
- wire: ip link add side up master $switch type veth peer name eth0 netns @side
- node: ip+ address add 172.16.0.1$N/24 dev $device
- side: |
    ip link set eth0 up
    ip+ address add 172.16.0.100/24 dev eth0
    ip+ route add 10.0.0.12/32 via 172.16.0.12
    ip+ route add 0.0.0.0/0 via 172.16.0.11
- router per node: ip+ route add 172.16.0.1$N/32 via 10.0.0.1$N
- neighbour per node: ip+ route add 172.16.0.1$N/32 via 10.0.0.1$N
