# Pods as the `bridge` plugin connects them, in hairpin mode and with an MTU of $mtu.
- node: |
    ip link add cni0 up mtu $mtu address 02:00:00:00:c0:0$N type bridge
    ip+ address add 10.1.$N.1/24 dev cni0
    sysctl net.bridge.bridge-nf-call-iptables=1
    sysctl net.bridge.bridge-nf-call-ip6tables=1
- node per pod: |
    ip link add veth$ID up mtu $mtu master cni0 type veth peer name eth0 mtu $mtu netns @pod
    ip link set veth$ID type bridge_slave hairpin on
- pod: |
    ip link set eth0 up
    ip+ address add $POD/24 dev eth0
    ip+ route add 0.0.0.0/0 via 10.1.$N.1
