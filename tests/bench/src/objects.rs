//! The cluster under test: numbered Services, each with endpoints of its own on other nodes.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use serde_json::{Value, json};
use tidegate_lab::Family;
use tidegate_lab::objects::{self, Edit, Port};

pub const ENDPOINTS: u32 = 10;
/// What [`CLUSTER_IPS`] and the Service maps have room for.
pub const MOST_SERVICES: u32 = 50_000;
pub const CLUSTER_IPS: &str = "10.100.0.0/16";

const FIRST_CLUSTER_IP: Ipv4Addr = Ipv4Addr::new(10, 100, 0, 1);
const FIRST_LOAD_BALANCER: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
const FIRST_POD: Ipv4Addr = Ipv4Addr::new(10, 8, 0, 1);
const PODS_ON_A_NODE: u32 = 100;
const PORT: u16 = 80;
const TARGET_PORT: u16 = 8080;

pub fn nth_address(first: Ipv4Addr, number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(first.to_bits() + number)
}

#[derive(Clone, Copy)]
pub struct Service(pub u32);

impl Service {
    pub fn first(count: u32) -> impl Iterator<Item = Self> {
        (0..count).map(Self)
    }

    /// The numbers of its pods, which are unique in the cluster.
    pub fn pods(self) -> Range<u32> {
        self.0 * ENDPOINTS..(self.0 + 1) * ENDPOINTS
    }

    pub fn load_balancer_address(self) -> SocketAddr {
        (nth_address(FIRST_LOAD_BALANCER, self.0), PORT).into()
    }

    /// A ClusterIP Service and its slice.
    pub fn objects(self) -> [Value; 2] {
        [self.object(), self.slice(self.pods())]
    }

    pub fn object(self) -> Value {
        objects::service(&self.name(), [nth_address(FIRST_CLUSTER_IP, self.0)], &[port()])
            .label("app", &self.name())
            .with("spec.selector.app", self.name())
    }

    /// The same as a LoadBalancer. It has no node port: a cluster has fewer than 3,000 of those.
    pub fn load_balancer_objects(self) -> [Value; 2] {
        let [service, slice] = self.objects();
        let service = service.load_balancer([self.load_balancer_address().ip()], "VIP");
        [service.with("spec.allocateLoadBalancerNodePorts", false), slice]
    }

    /// Its slice, with the first endpoint replaced by one that no Service starts with.
    pub fn slice_with_spare(self, spare: u32) -> Value {
        self.slice(self.pods().skip(1).chain([MOST_SERVICES * ENDPOINTS + spare]))
    }

    /// With the fields that the EndpointSlice controller writes for each endpoint.
    pub fn slice(self, pods: impl IntoIterator<Item = u32>) -> Value {
        let endpoint = |pod| {
            let uid = format!("00000000-0000-4000-8000-{pod:012x}");
            let target =
                json!({"kind": "Pod", "namespace": "default", "name": self.pod_name(pod), "uid": uid});
            objects::endpoint(nth_address(FIRST_POD, pod), Some(&node_name(pod)))
                .with("conditions", json!({"ready": true, "serving": true, "terminating": false}))
                .with("zone", format!("zone-{}", pod % 3))
                .with("targetRef", target)
        };
        objects::slice(&self.name(), Family::V4, &[port()], pods.into_iter().map(endpoint))
            .with("metadata.name", format!("{}-x7k2p", self.name()))
            .label("app", &self.name())
            .label("endpointslice.kubernetes.io/managed-by", "endpointslice-controller.k8s.io")
    }

    pub fn pod_objects(self) -> impl Iterator<Item = Value> {
        self.pods().map(move |pod| {
            let labels = json!({"app": self.name(), "pod-template-hash": "5d8f7c9b64"});
            let ports = json!([{"name": "http", "containerPort": TARGET_PORT}]);
            objects::pod(&self.pod_name(pod), [nth_address(FIRST_POD, pod)])
                .with("metadata.labels", labels)
                .on_node(&node_name(pod))
                .with("spec.containers", [json!({"name": "web", "image": "web", "ports": ports})])
        })
    }

    fn name(self) -> String {
        format!("service-{}", self.0)
    }

    fn pod_name(self, pod: u32) -> String {
        format!("{}-5d8f7c9b64-{pod:05x}", self.name())
    }
}

fn node_name(pod: u32) -> String {
    format!("worker-{}", pod / PODS_ON_A_NODE)
}

fn port() -> Port {
    Port::tcp(PORT).to(TARGET_PORT).named("http")
}
