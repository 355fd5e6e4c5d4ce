# Calico's pods, with an MTU of $mtu, and the rules of Felix that touch all their traffic.
- node per pod: |
    ip link add cali$ID up mtu $mtu address ee:ee:ee:ee:ee:ee type veth peer name eth0 mtu $mtu netns @pod
    ip+ route add $POD/32 dev cali$ID
- node per pod: |
    sysctl net.ipv4.conf.cali$ID.proxy_arp=1
    sysctl net.ipv4.neigh.cali$ID.proxy_delay=0
    sysctl net.ipv4.conf.cali$ID.route_localnet=1
    sysctl net.ipv6.conf.cali$ID.proxy_ndp=1
- pod: |
    ip link set eth0 up
    ip+ address add $POD/32 dev eth0
    ip route add 169.254.1.1 dev eth0 scope link
    ip route add default via 169.254.1.1
    ip6 route add default via fe80::ecee:eeff:feee:eeee dev eth0
- node: |
    ip+ route add blackhole 10.1.$N.0/24
    iptables+ -t raw -A PREROUTING -i cali+ -m rpfilter --validmark --invert -j DROP
    iptables+ -A INPUT -i cali+ -m conntrack --ctstate INVALID -j DROP
    iptables+ -A FORWARD -i cali+ -m conntrack --ctstate INVALID -j DROP
    iptables+ -A FORWARD -o cali+ -m conntrack --ctstate INVALID -j DROP
    iptables+ -t nat -A POSTROUTING -s 10.1.0.0/16 ! -d 10.1.0.0/16 -j MASQUERADE
