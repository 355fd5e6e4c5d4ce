//! A SYN that meets the record of an open connection.

use std::net::{Ipv4Addr, SocketAddr};

use tidegate_common::DropReason::{PolicyEgress, PolicyIngress};
use tidegate_packets::Action::Pass;
use tidegate_packets::Device::{Client, Server};
use tidegate_packets::craft::*;
use tidegate_packets::inspect::ends;
use tidegate_packets::manifest::{PORT, TARGET_PORT, deny_all, pods, policy, service};
use tidegate_packets::{CLIENT, Family, Hook, Host, NODE, REMOTE, Rig, SERVER, SERVICE};

use crate::from_scratch;

const FAR: u32 = 1 << 29;

fn pass(rig: &mut Rig, hook: Hook, packet: Datagram) -> (SocketAddr, SocketAddr) {
    ends(&rig.expect(Pass, hook, &packet.frame()))
}

/// The client sends 101 next, and the server 501.
fn connect(rig: &mut Rig, family: Family) -> [SocketAddr; 3] {
    let (client, frontend) = (CLIENT.at(family, 40000), SERVICE.at(family, PORT));
    let (_, backend) = pass(rig, Hook::From(Client), segment(client, frontend, SYN, [100, 0], 0));
    pass(rig, Hook::To(Client), segment(backend, client, SYN | ACK, [500, 101], 0));
    pass(rig, Hook::From(Client), segment(client, frontend, ACK, [101, 501], 0));
    [client, frontend, backend]
}

#[test]
fn a_port_whose_backend_has_died_reaches_the_next_under_an_egress_policy() {
    let egress = policy("client", "policyTypes: [Egress], egress: [{to: [{podSelector: {}}]}]");
    from_scratch(&Default::default(), &[pods(), egress, service("", &[REMOTE])], |rig, family| {
        let [client, frontend, _] = connect(rig, family);
        // The backend's node has died, so the client's FIN gets no answer.
        pass(rig, Hook::From(Client), segment(client, frontend, FIN | ACK, [101, 501], 0));
        let successor = Host(Ipv4Addr::new(10, 2, 0, 9));
        let pods = Family::ALL.into_iter().fold(pods(), |yaml, family| {
            yaml.replace(&REMOTE.ip(family).to_string(), &successor.ip(family).to_string())
        });
        rig.apply(&(pods + &service("", &[successor]))).unwrap();
        rig.age_flows(600);

        let syn = segment(client, frontend, SYN, [FAR, 0], 0).frame();
        let is_served = [1, 2, 4, 8, 16, 32].into_iter().any(|pause| {
            let run = rig.run(Hook::From(Client), &syn).unwrap();
            rig.age_flows(pause);
            run.action == Pass && ends(&run.frame).1 == successor.at(family, TARGET_PORT)
        });
        assert!(is_served, "drops: {:?}", rig.drops());
    });
}

#[test]
fn the_nodes_connection_to_a_pod_carries_none_from_the_pod_past_policy() {
    from_scratch(&Default::default(), &[pods(), deny_all("server")], |rig, family| {
        let (node, pod) = (NODE.at(family, 40000), SERVER.at(family, TARGET_PORT));
        pass(rig, Hook::NodeTo(Server), segment(node, pod, SYN, [100, 0], 0));
        pass(rig, Hook::From(Server), segment(pod, node, SYN | ACK, [500, 101], 0));
        pass(rig, Hook::NodeTo(Server), segment(node, pod, FIN | ACK, [101, 501], 0));
        rig.expect_drop(PolicyEgress, Hook::From(Server), &segment(pod, node, SYN, [FAR, 0], 0).frame());
    });
}

#[test]
fn a_connection_that_reopens_a_tuple_the_other_way_is_cut_by_its_own_policy() {
    from_scratch(&Default::default(), &[pods()], |rig, family| {
        let (pod, peer) = (CLIENT.at(family, 40000), REMOTE.at(family, TARGET_PORT));
        pass(rig, Hook::From(Client), segment(pod, peer, SYN, [100, 0], 0));
        pass(rig, Hook::To(Client), segment(peer, pod, SYN | ACK, [500, 101], 0));
        pass(rig, Hook::From(Client), segment(pod, peer, FIN | ACK, [101, 501], 0));

        pass(rig, Hook::To(Client), segment(peer, pod, SYN, [FAR, 0], 0));
        pass(rig, Hook::From(Client), segment(pod, peer, SYN | ACK, [2 * FAR, FAR + 1], 0));
        let data = segment(peer, pod, ACK, [FAR + 1, 2 * FAR + 1], 0).frame();
        rig.expect_untouched(Hook::To(Client), &data);
        rig.apply(&policy("client", "policyTypes: [Ingress]")).unwrap();
        rig.expect_drop(PolicyIngress, Hook::To(Client), &data);
    });
}

/// Linux answers such SYNs at most twice a second, so the second of a pair gets no answer.
#[test]
fn an_unanswered_blind_syn_lets_no_blind_reset_end_a_connection() {
    from_scratch(&Default::default(), &[pods(), service("", &[REMOTE])], |rig, family| {
        let [client, frontend, backend] = connect(rig, family);
        pass(rig, Hook::From(Client), segment(client, frontend, SYN, [FAR, 0], 0));
        pass(rig, Hook::To(Client), segment(backend, client, RST, [FAR, 0], 0));
        rig.age_flows(15);
        assert_eq!(pass(rig, Hook::From(Client), segment(client, frontend, ACK, [101, 501], 0)).1, backend);
    });
}
