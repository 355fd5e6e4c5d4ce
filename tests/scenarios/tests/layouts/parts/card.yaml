# The card eth$card of each node, plugged into $switch. A bare veth would pass for a pod's, so a macvlan stands in.
# Without offloads the cable carries real checksums, and no frame over its MTU.
- wire per node: |
    ip link add port$card-$N up master $switch type veth peer name cable$card-$N address 02:00:00:00:0$card:0$N
    ip link set cable$card-$N up
    ip link add link cable$card-$N name eth$card netns @node type macvlan mode passthru
- wire per node: |
    ethtool --offload port$card-$N tx off
    ethtool --offload cable$card-$N tx off
- node: ip link set eth$card up
