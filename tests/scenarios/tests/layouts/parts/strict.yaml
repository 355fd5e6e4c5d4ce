# Strict reverse path filters, and a firewall that drops what conntrack calls invalid.
- node: |
    sysctl net.ipv4.conf.all.rp_filter=1
    iptables+ -A INPUT -m conntrack --ctstate INVALID -j DROP
    iptables+ -A FORWARD -m conntrack --ctstate INVALID -j DROP
    ip6tables -t mangle -A PREROUTING -p ipv6-icmp --icmpv6-type neighbour-solicitation -j ACCEPT
    ip6tables -t mangle -A PREROUTING -p ipv6-icmp --icmpv6-type neighbour-advertisement -j ACCEPT
    ip6tables -t mangle -A PREROUTING -m rpfilter --validmark --invert -j DROP
