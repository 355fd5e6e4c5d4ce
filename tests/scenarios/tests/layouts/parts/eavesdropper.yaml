# Counts what crosses the switch: packets of the pod range, and those of the tunnel, whose protocol is $protocol.
- wire: |
    nft add table bridge eavesdropper
    nft add counter bridge eavesdropper clear
    nft add counter bridge eavesdropper encrypted
    nft add chain bridge eavesdropper frames '{ type filter hook prerouting priority 0; }'
    nft add rule bridge eavesdropper frames meta l4proto $protocol counter name encrypted
    nft add rule bridge eavesdropper frames ip saddr 10.1.0.0/16 counter name clear
    nft add rule bridge eavesdropper frames ip daddr 10.1.0.0/16 counter name clear
    nft add rule bridge eavesdropper frames ip6 saddr fd00:a:0:1::/64 counter name clear
    nft add rule bridge eavesdropper frames ip6 daddr fd00:a:0:1::/64 counter name clear
