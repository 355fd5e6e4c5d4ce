# Where each value of `platform` has its container runtime look for CNI configurations and plugins.
bottlerocket: {conf: /etc/cni/net.d, bin: /opt/cni/bin}
k3s: {conf: /var/lib/rancher/k3s/agent/etc/cni/net.d, bin: /var/lib/rancher/k3s/data/cni}
microk8s: {conf: /var/snap/microk8s/current/args/cni-network, bin: /var/snap/microk8s/current/opt/cni/bin}
rke2: {conf: /etc/cni/net.d, bin: /opt/cni/bin}
talos: {conf: /etc/cni/net.d, bin: /opt/cni/bin}
