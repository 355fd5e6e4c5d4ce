# One client port reaches one backend through two Services, and both connections work at the same time.
steps:
  - pods:
      client: {node: a}
      near: {node: a}
      far: {node: b}
    services:
      near-1: {type: NodePort, backends: [near]}
      near-2: {type: NodePort, backends: [near]}
      far-1: {type: NodePort, backends: [far]}
      far-2: {type: NodePort, backends: [far]}
    expect: &all-open
      - client:4000 -> near-1:80 on a = near from client
      - client:4000 -> near-2:80 on b = near from client
      - client:4000 -> far-1:80 on c = far from client
      - client:4000 -> far-2:80 on d = far from client
      - outside:4000 -> near-1@node-a:80 on e = near
      - outside:4000 -> near-2@node-a:80 on f = near
      - outside:4000 -> far-1@node-a:80 on g = far
      - outside:4000 -> far-2@node-a:80 on h = far
  - expect: *all-open
