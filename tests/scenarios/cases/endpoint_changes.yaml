# New connections follow the endpoints. An open TCP connection stays with its backend while that drains.
steps:
  - pods:
      client: {node: a}
      web-1: {node: b}
    services:
      web: {type: NodePort, backends: [web-1]}
    expect:
      - client -> web:80/tcp on inner = web-1
      - outside -> web@node-a:80/tcp on outer = web-1
  - pods:
      web-2: {node: a}
      web-3: {node: b}
    services:
      web: {type: NodePort, backends: [web-1, web-2, web-3]}
    expect:
      - client -> web:80 = web-1 web-2 web-3
      - outside -> web@node-a:80 = web-1 web-2 web-3
  - services:
      web: {type: NodePort, backends: [web-1 terminating, web-2, web-3]}
    expect:
      - client -> web:80 = web-2 web-3
      - outside -> web@node-a:80 = web-2 web-3
      - client -> web:80/tcp on inner = web-1
      - outside -> web@node-a:80/tcp on outer = web-1
  # With nothing ready, a terminating backend is better than none.
  - pods: {web-2: null}
    services:
      web: {type: NodePort, backends: [web-1 terminating, web-3 unready]}
    expect:
      - client -> web:80 = web-1
      - outside -> web@node-a:80 = web-1
