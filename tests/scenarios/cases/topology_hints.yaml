# Hints apply only if every ready endpoint has one and some name this node, or else its zone.
steps:
  - pods:
      client: {node: a}
      one: {node: a}
      two: {node: b}
    services:
      zonal: {backends: [one for zone-b, two for zone-a]}
      nodal: {backends: [one for node-a zone-b, two for node-b zone-a]}
      partial: {backends: [one for zone-a, two]}
      elsewhere: {backends: [one for zone-b, two for zone-b]}
      unready: {backends: [one unready for zone-a, two for zone-b]}
    expect:
      - client -> zonal:80 = two
      - client -> nodal:80 = one
      - client -> partial:80 = one two
      - client -> elsewhere:80 = one two
      - client -> unready:80 = two
