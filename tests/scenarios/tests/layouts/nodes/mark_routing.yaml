# Two cards with a gateway each. A connection mark sends replies back by the second, and the router drops any that stray.
second_addresses: [172.16.0.11, 172.16.0.12]
other_source:
  # A program's IPv6 lookup ends at a `throw` route, so the stack routes these, from the Node's address.
  - node-a> nodeport-a2 >near tcp6|udp6
no_host_routing: true
steps:
  - use: one-card
  - use: second-gateway
  - use: ptp mtu=1500
  - router: iptables+ -t raw -A PREROUTING -i eth0 -s 172.16.0.0/24 -j DROP
  - node: |
      ip+ rule add priority 100 fwmark 0x1/0x1 lookup 100
      ip+ rule add priority 101 from 172.16.0.1$N lookup 100
      iptables+ -t mangle -A PREROUTING -i eth1 -m conntrack --ctstate NEW -j CONNMARK --set-xmark 0x1/0x1
      iptables+ -t mangle -A PREROUTING -m conntrack --ctdir REPLY -j CONNMARK --restore-mark --mask 0x1
      iptables+ -t mangle -A OUTPUT -m conntrack --ctdir REPLY -j CONNMARK --restore-mark --mask 0x1
