# The usual node.
- use: outside
- use: card card=0 switch=switch0
- use: address device=eth0
