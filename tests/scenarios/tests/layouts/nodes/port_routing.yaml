# A rule that selects by port, for traffic that is no Service's. With one, the reverse path filter looks at ports.
steps:
  - use: one-card
  - use: routed-pods
  - node: ip+ rule add priority 1000 ipproto tcp dport 25 lookup 100
