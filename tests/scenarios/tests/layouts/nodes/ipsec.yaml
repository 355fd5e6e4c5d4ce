# Policy-based IPsec in tunnel mode. The routes look plain, and xfrm encrypts whatever is from or to a pod.
guest: true
encrypted: true
steps:
  - use: one-card
  - use: eavesdropper protocol=esp
  - use: ptp mtu=1400
  - use: strict
  - node: |
      ip+ route add 10.1.$PEER.0/24 via 10.0.0.1$PEER
      ip+ xfrm state add src 10.0.0.1$N dst 10.0.0.1$PEER proto esp spi 0x10$N reqid 1 mode tunnel aead rfc4106(gcm(aes)) 0x000000000000000000000000000000000000000$N 128
      ip+ xfrm state add src 10.0.0.1$PEER dst 10.0.0.1$N proto esp spi 0x10$PEER reqid 1 mode tunnel aead rfc4106(gcm(aes)) 0x000000000000000000000000000000000000000$PEER 128
  - use: ipsec-policy own=10.1.$N.0/24 far=10.1.$PEER.0/24
  - use: ipsec-policy own=10.0.0.1$N/32 far=10.1.$PEER.0/24
  - use: ipsec-policy own=10.1.$N.0/24 far=10.0.0.1$PEER/32
