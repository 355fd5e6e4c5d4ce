steps:
  - pods:
      client: {node: a}
      server: {node: b}
    services:
      headless: {headless: true, externalIp: true, backends: [server]}
      alias: {type: ExternalName, externalIp: true, backends: [server], spec: {externalName: example.org}}
      foreign: {labels: {service.kubernetes.io/service-proxy-name: another}, backends: [server]}
      proxied: {type: LoadBalancer, ipMode: Proxy, backends: [server]}
    expect:
      - outside -> headless@external:80 = ignored
      - outside -> alias@external:80 = ignored
      - client -> foreign:80 = ignored
      - client -> proxied@lb:80 = ignored
      - outside -> proxied@lb:80 = ignored
      - outside -> proxied@node-a:80 = server
  - services:
      foreign: {backends: [server]}
    expect:
      - client -> foreign:80 = server
