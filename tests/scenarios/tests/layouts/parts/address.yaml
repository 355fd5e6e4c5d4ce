# The node's address and default route, on $device.
- node: |
    ip+ address add 10.0.0.1$N/24 dev $device
    ip+ route add 0.0.0.0/0 via 10.0.0.1
