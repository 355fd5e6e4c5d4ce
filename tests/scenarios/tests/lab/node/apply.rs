//! `tidegate apply`: what it restores, and what it leaves alone.

use std::fs;

use anyhow::Result;
use tidegate::bpf::{Hooks, RawMap};
use tidegate::source::snapshot;
use tidegate_lab::address::{Node, PODS};
use tidegate_lab::{Cluster, Xdp};
use tidegate_scenarios::{Lab, Traffic};

use super::{
    apply, assert_applies, edit_snapshot, idle_agent, lose_kernel_state, switches, wait_for_snapshot,
};

const STORY: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  open: {node: a}
  old: {node: a, number: 50, labels: {role: friend}}
  guarded: {node: a, labels: {app: secret}}
services:
  public: {backends: [open]}
  reused: {backends: [old]}
  secret: {type: NodePort, backends: [guarded]}
  host: {backends: [node-a]}
policies:
  friends:
    podSelector: {matchLabels: {app: secret}}
    ingress:
      - from:
          - podSelector: {matchLabels: {role: friend}}
          - podSelector: {matchLabels: {name: client}}
";

const NOTHING: &str = "wrote 0 entries and deleted 0";

#[test]
fn apply_undoes_nothing_and_gives_a_new_pod_nothing_of_an_old_one() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    lab.play(STORY)?;
    let (folder, ranges) = (lab.cluster.folder().join("manifests"), PODS.dual_stack());
    let manifests = ["--manifests", &folder.to_string_lossy(), "--cluster-cidr", &ranges, "--xdp", "native"];

    let traffic = Traffic::start(&lab, &["client -> secret:80"], &["stranger -> secret:80"])?;
    assert_applies(&lab.agents[0], &[], "an agent is running");
    let (succeeds, text) = apply(&lab.agents[0], &manifests)?;
    assert!(!succeeds && text.contains("stop it first"), "{text}");
    // Without a signal, so that the file is one that a running agent wrote.
    wait_for_snapshot(&lab.agents[0], r#""name":"secret""#)?;
    lab.agents[0].kill();
    assert_applies(&lab.agents[0], &[], "programmed already");
    assert_applies(&lab.agents[0], &manifests, NOTHING);
    traffic.finish()?;

    // The same boot: a pod that is provably the same keeps its Service, unless it needs its policy.
    lose_kernel_state(&lab.cluster, &mut lab.agents[0])?;
    lab.change("{pods: {old: null, heir: {node: a, number: 50}}, services: {reused: {backends: []}}}")?;
    assert_applies(&lab.agents[0], &[], "wait for the agent");
    lab.expect(&[
        "client -> public:80 = open",
        "client -> host:80 = node-a",
        "client -> reused:80 = refused",
        "heir -> secret:80 = refused",
        "outside -> secret@node-a:80 = refused",
    ])?;
    assert!(lab.agent(Node::A).dump("policy_peers")?.is_empty());

    // A run that was cut short is finished by the next.
    fs::create_dir(lab.agents[0].pin_dir.join("restoring"))?;
    assert_applies(&lab.agents[0], &[], &format!("{NOTHING}\n"));
    assert_applies(&lab.agents[0], &[], "programmed already");

    // Manifests bring their policy along, and one bad object stops no other.
    let bad =
        lab.save("bad.yaml", "{apiVersion: v1, kind: Service, metadata: {name: bad}, spec: {ports: 1}}")?;
    let (succeeds, text) = apply(&lab.agents[0], &manifests)?;
    assert!(!succeeds && text.contains("default/bad") && !text.contains(NOTHING), "{text}");
    lab.expect(&["client -> secret:80 = guarded", "heir -> secret:80 = dropped"])?;
    fs::remove_file(bad)?;
    assert_applies(&lab.agents[0], &manifests, NOTHING);

    // With no hook and a pin missing, the policy in the other maps is still newer than the snapshot.
    fs::remove_dir_all(Hooks::new(&lab.agents[0].pin_dir).folder())?;
    fs::remove_file(lab.agents[0].pin_dir.join("frontends"))?;
    assert_applies(&lab.agents[0], &[], "programmed already");
    Ok(())
}

#[test]
fn a_useless_snapshot_is_named_and_set_aside() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let mut agent = idle_agent(&cluster)?;
    assert_applies(&agent, &[], "no snapshot");
    agent.flags.push("--map-capacity=frontends=1234".into());
    agent.start()?;
    agent.wait_ready()?;
    lose_kernel_state(&cluster, &mut agent)?;

    let [file, _, aside] = snapshot::files(&agent.state_dir);
    let good = fs::read_to_string(&file)?;
    let spoilers: [(&str, &dyn Fn() -> Result<()>); 5] = [
        ("is torn", &|| Ok(fs::write(&file, &good[..good.len() / 2])?)),
        ("is no snapshot", &|| Ok(fs::write(&file, "hello\n")?)),
        ("has version 9", &|| Ok(fs::write(&file, good.replacen("snapshot 1", "snapshot 9", 1))?)),
        ("is that of the node", &|| edit_snapshot(&agent, |header| header.node = "another".into())),
        ("is stale", &|| edit_snapshot(&agent, |header| header.written_at -= 25 * 3600)),
    ];
    for (flaw, spoil) in spoilers {
        fs::write(&file, &good)?;
        spoil()?;
        let spoilt = fs::read(&file)?;
        assert_applies(&agent, &[], &format!("{} {flaw}", file.display()));
        assert!(!file.exists() && fs::read(&aside)? == spoilt, "{flaw}");
        assert_eq!(
            (fs::read_dir(&agent.pin_dir)?.count(), switches(&cluster)?),
            (0, vec![false; 3]),
            "{flaw}"
        );
    }
    fs::rename(aside, file)?;
    assert_applies(&agent, &["--snapshot-max-age", "26h"], "wrote");
    assert_eq!(switches(&cluster)?, [true; 3]);
    assert_eq!(RawMap::open(&agent.pin_dir.join("frontends"))?.capacity(), 1234);
    Ok(())
}
