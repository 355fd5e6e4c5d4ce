# The neighbour is no longer on the nodes' link, as far as it knows. The router sends no redirects to say otherwise.
- neighbour: |
    ip+ route replace 10.96.0.0/24 via 10.0.0.1
    ip+ route replace 203.0.113.0/24 via 10.0.0.1
- neighbour per node: ip+ route add 10.0.0.1$N/32 via 10.0.0.1
- router: |
    sysctl net.ipv4.conf.all.send_redirects=0
    sysctl net.ipv4.conf.eth0.send_redirects=0
    ip6tables -A OUTPUT -p ipv6-icmp --icmpv6-type redirect -j DROP
