//! `--only`, on node `a`.

use anyhow::Result;
use tidegate_lab::Xdp;
use tidegate_lab::address::Node;
use tidegate_scenarios::Lab;

const SHOP: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  web-1: {node: a, labels: {app: web}}
services:
  web: {type: LoadBalancer, backends: [web-1]}
  closed: {type: NodePort, backends: [client]}
policies:
  client:
    podSelector: {matchLabels: {name: client}}
    policyTypes: [Ingress, Egress]
    egress: [{to: [{podSelector: {matchLabels: {app: web}}}]}]
";

#[test]
fn each_mode_leaves_the_other_job_to_others() -> Result<()> {
    let mut lab = Lab::with_shared_api_server(Xdp::Off)?;
    lab.play(SHOP)?;
    let from_outside = ["outside -> web@lb:80 = web-1", "outside -> web@node-a:80 = web-1"];
    let policy = ["client -> stranger:80 = dropped", "client -> web:80 = web-1 from client"];

    restart_with(&mut lab, "--only=services")?;
    lab.expect(&from_outside)?;
    lab.expect(&["client -> stranger:80 = stranger", "outside -> closed@node-a:80 = client"])?;

    restart_with(&mut lab, "--only=policy")?;
    lab.expect(&policy)?;
    // The node itself refuses a port that nothing serves.
    lab.expect(&["outside -> web@lb:80 = ignored", "outside -> web@node-a:80/tcp = refused"])?;

    let mut proxy = lab.kube_proxy(Node::A)?;
    proxy.start()?;
    lab.expect(&from_outside)?;
    lab.expect(&policy)?;
    lab.expect(&["outside -> closed@node-a:80 = dropped", "node-a -> web:80 = web-1"])
}

fn restart_with(lab: &mut Lab, flag: &str) -> Result<()> {
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags = vec![flag.into()];
    agent.start()?;
    agent.wait_ready()
}
