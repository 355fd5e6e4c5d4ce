# Pods as the `ptp` plugin connects them, with an MTU of $mtu, and masquerade outside the pod range.
- node per pod: |
    ip link add veth$ID up mtu $mtu type veth peer name eth0 mtu $mtu netns @pod
    ip+ address add 10.1.$N.1/32 dev veth$ID
    ip+ route add $POD/32 dev veth$ID
- pod: |
    ip link set eth0 up
    ip+ address add $POD/24 dev eth0 noprefixroute
    ip+ route add 10.1.$N.1/32 dev eth0
    ip+ route add 0.0.0.0/0 via 10.1.$N.1
- node: |
    iptables+ -t nat -N MASQ-AGENT
    iptables+ -t nat -A POSTROUTING -s 10.1.0.0/16 -m addrtype ! --dst-type LOCAL -j MASQ-AGENT
    iptables+ -t nat -A MASQ-AGENT -d 10.1.0.0/16 -j RETURN
    iptables+ -t nat -A MASQ-AGENT -j MASQUERADE
