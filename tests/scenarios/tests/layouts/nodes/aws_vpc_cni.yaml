# The AWS VPC CNI. Pods have addresses of the nodes' subnet, and the second pods have those of the second card.
ipv4_only: true
no_cluster_cidr: true
second_pods: true
second_addresses: [10.0.0.21, 10.0.0.22]
unanswered:
  # Only a local address earns the connection mark, so these replies leave by the second card.
  - distant>|neighbour> balancer|clusterip|external >near-2
  # The Service's rule comes before the one that marks what leaves the VPC.
  - client-2> clusterip >distant
  # The second card's reverse path filter is strict, and only its own pods route by it.
  - far>|far-2>|node-b>|distant>|neighbour> nodeport-a2
  - client>|client-2>|near>|near-2>|node-a>|distant>|neighbour> nodeport-b2
other_source:
  # The CNI's rule masquerades what leaves the VPC before the agent's hook would.
  - client-2> balancer|external|nodeport* Cluster >distant
no_host_routing: true
steps:
  - use: outside
  - use: card card=0 switch=switch0
  - use: card card=1 switch=switch0
  # The fabric answers all ARP, delivers by address, and drops a source that is not the card's.
  - wire: |
      sysctl net.ipv4.conf.all.forwarding=1
      sysctl net.ipv4.conf.all.proxy_arp=1
      sysctl net.ipv4.conf.all.rp_filter=1
      sysctl net.ipv4.neigh.switch0.proxy_delay=0
      ip address add 10.0.0.2/24 dev switch0
      ip route add default via 10.0.0.1
  - wire per node: |
      ip link set port0-$N nomaster
      ip link set port1-$N nomaster
      ip route add 10.0.0.1$N dev port0-$N
      ip route add 10.0.0.2$N dev port1-$N
      ip neighbour add 10.0.0.1$N dev port0-$N lladdr 02:00:00:00:00:0$N
      ip neighbour add 10.0.0.2$N dev port1-$N lladdr 02:00:00:00:01:0$N
      sysctl net.ipv4.neigh.port0-$N.proxy_delay=0
      sysctl net.ipv4.neigh.port1-$N.proxy_delay=0
  - wire per first pod: ip route add $POD via 10.0.0.1$N
  - wire per second pod: ip route add $POD via 10.0.0.2$N
  - wire: |
      ip route add 10.96.0.0/24 via 10.0.0.11
      ip route add 203.0.113.0/24 via 10.0.0.11
  - router: ip route add 10.1.0.0/16 via 10.0.0.2
  - neighbour: ip route add 10.1.0.0/16 via 10.0.0.2
  - node: |
      ip address add 10.0.0.1$N/15 dev eth0
      ip route add default via 10.0.0.1 dev eth0
      ip address add 10.0.0.2$N/15 dev eth1 noprefixroute
      ip route add 10.0.0.1 dev eth1 scope link table 2
      ip route add default via 10.0.0.1 dev eth1 table 2
      ip rule add priority 1024 fwmark 0x80/0x80 lookup main
      ip rule add priority 32765 from 10.0.0.2$N lookup 2
      sysctl net.ipv4.conf.all.rp_filter=1
      sysctl net.ipv4.conf.eth0.rp_filter=2
      iptables -t mangle -A PREROUTING -i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
      iptables -t mangle -A PREROUTING -i eni+ -j CONNMARK --restore-mark --mask 0x80
      iptables -t nat -N AWS-CONNMARK-CHAIN-0
      iptables -t nat -A AWS-CONNMARK-CHAIN-0 -d 10.0.0.0/15 -j RETURN
      iptables -t nat -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
      iptables -t nat -A PREROUTING -i eni+ -j AWS-CONNMARK-CHAIN-0
      iptables -t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80
      iptables -t nat -N AWS-SNAT-CHAIN-0
      iptables -t nat -A AWS-SNAT-CHAIN-0 -d 10.0.0.0/15 -j RETURN
      iptables -t nat -A AWS-SNAT-CHAIN-0 ! -o vlan+ -m addrtype ! --dst-type LOCAL -j SNAT --to-source 10.0.0.1$N
      iptables -t nat -A POSTROUTING -j AWS-SNAT-CHAIN-0
  - node per pod: |
      ip link add eni$ID up address 02:00:00:00:e0:$ID type veth peer name eth0 netns @pod
      ip route add $POD dev eni$ID scope link
      ip rule add priority 512 to $POD lookup main
  - node per second pod: ip rule add priority 1536 from $POD lookup 2
  - pod: |
      ip link set eth0 up
      ip address add $POD/32 dev eth0
      ip route add 169.254.1.1 dev eth0 scope link
      ip route add default via 169.254.1.1
      ip neighbour add 169.254.1.1 dev eth0 lladdr 02:00:00:00:e0:$ID
