# All between $own and $far must take the tunnel to the other node.
- node: |
    ip+ xfrm policy add src $own dst $far dir out tmpl src 10.0.0.1$N dst 10.0.0.1$PEER proto esp reqid 1 mode tunnel
    ip+ xfrm policy add src $far dst $own dir in tmpl src 10.0.0.1$PEER dst 10.0.0.1$N proto esp reqid 1 mode tunnel
    ip+ xfrm policy add src $far dst $own dir fwd tmpl src 10.0.0.1$PEER dst 10.0.0.1$N proto esp reqid 1 mode tunnel
