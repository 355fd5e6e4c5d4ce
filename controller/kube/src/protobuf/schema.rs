//! The fields that are read: each one's number in Kubernetes' `generated.proto`, and its name in JSON.

use Shape::{Boolean, Integer, List, Map, Message, Text, Time};

pub(crate) type Schema = &'static [(u32, &'static str, Shape)];

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Text,
    Integer,
    Boolean,
    Time,
    Message(Schema),
    List(&'static Shape),
    /// From text to text.
    Map,
}

pub(crate) const TYPE: Schema = &[(2, "kind", Text)];
pub(crate) const LIST_METADATA: Schema = &[(2, "resourceVersion", Text), (3, "continue", Text)];
pub(crate) const STATUS: Schema = &[(3, "message", Text), (6, "code", Integer)];

const METADATA: Shape = Message(&[
    (1, "name", Text),
    (3, "namespace", Text),
    (5, "uid", Text),
    (6, "resourceVersion", Text),
    (8, "creationTimestamp", Time),
    (9, "deletionTimestamp", Time),
    (11, "labels", Map),
    (12, "annotations", Map),
    (13, "ownerReferences", List(&OWNER)),
]);
const OWNER: Shape = Message(&[(1, "kind", Text), (3, "name", Text), (6, "controller", Boolean)]);

pub(crate) const NAMESPACE: Schema = &[(1, "metadata", METADATA)];

pub(crate) const NODE: Schema =
    &[(1, "metadata", METADATA), (2, "spec", NODE_SPEC), (3, "status", NODE_STATUS)];
const NODE_SPEC: Shape =
    Message(&[(1, "podCIDR", Text), (5, "taints", List(&TAINT)), (7, "podCIDRs", List(&Text))]);
const TAINT: Shape = Message(&[(1, "key", Text)]);
const NODE_STATUS: Shape = Message(&[(5, "addresses", List(&NODE_ADDRESS))]);
const NODE_ADDRESS: Shape = Message(&[(1, "type", Text), (2, "address", Text)]);

pub(crate) const POD: Schema = &[(1, "metadata", METADATA), (2, "spec", POD_SPEC), (3, "status", POD_STATUS)];
const POD_SPEC: Shape = Message(&[
    (2, "containers", List(&CONTAINER)),
    (10, "nodeName", Text),
    (11, "hostNetwork", Boolean),
    (20, "initContainers", List(&CONTAINER)),
]);
const CONTAINER: Shape = Message(&[(6, "ports", List(&CONTAINER_PORT)), (24, "restartPolicy", Text)]);
const CONTAINER_PORT: Shape =
    Message(&[(1, "name", Text), (3, "containerPort", Integer), (4, "protocol", Text)]);
const POD_STATUS: Shape = Message(&[
    (1, "phase", Text),
    (5, "hostIP", Text),
    (6, "podIP", Text),
    (12, "podIPs", List(&POD_ADDRESS)),
    (16, "hostIPs", List(&POD_ADDRESS)),
]);
const POD_ADDRESS: Shape = Message(&[(1, "ip", Text)]);

pub(crate) const ENDPOINT_SLICE: Schema = &[
    (1, "metadata", METADATA),
    (2, "endpoints", List(&ENDPOINT)),
    (3, "ports", List(&SLICE_PORT)),
    (4, "addressType", Text),
];
const ENDPOINT: Shape = Message(&[
    (1, "addresses", List(&Text)),
    (2, "conditions", CONDITIONS),
    (6, "nodeName", Text),
    (8, "hints", HINTS),
]);
const CONDITIONS: Shape =
    Message(&[(1, "ready", Boolean), (2, "serving", Boolean), (3, "terminating", Boolean)]);
const HINTS: Shape = Message(&[(1, "forZones", List(&HINT)), (2, "forNodes", List(&HINT))]);
const HINT: Shape = Message(&[(1, "name", Text)]);
const SLICE_PORT: Shape = Message(&[(1, "name", Text), (2, "protocol", Text), (3, "port", Integer)]);

pub(crate) const SERVICE: Schema =
    &[(1, "metadata", METADATA), (2, "spec", SERVICE_SPEC), (3, "status", SERVICE_STATUS)];
const SERVICE_SPEC: Shape = Message(&[
    (1, "ports", List(&SERVICE_PORT)),
    (3, "clusterIP", Text),
    (4, "type", Text),
    (5, "externalIPs", List(&Text)),
    (7, "sessionAffinity", Text),
    (9, "loadBalancerSourceRanges", List(&Text)),
    (11, "externalTrafficPolicy", Text),
    (12, "healthCheckNodePort", Integer),
    (14, "sessionAffinityConfig", AFFINITY),
    (17, "ipFamilyPolicy", Text),
    (18, "clusterIPs", List(&Text)),
    (19, "ipFamilies", List(&Text)),
    (22, "internalTrafficPolicy", Text),
]);
const SERVICE_PORT: Shape =
    Message(&[(1, "name", Text), (2, "protocol", Text), (3, "port", Integer), (5, "nodePort", Integer)]);
const AFFINITY: Shape = Message(&[(1, "clientIP", Message(&[(1, "timeoutSeconds", Integer)]))]);
const SERVICE_STATUS: Shape = Message(&[(1, "loadBalancer", Message(&[(1, "ingress", List(&INGRESS))]))]);
const INGRESS: Shape = Message(&[(1, "ip", Text), (3, "ipMode", Text)]);
