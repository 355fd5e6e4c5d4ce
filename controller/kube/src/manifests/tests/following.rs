use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tidegate_core::model::Event;
use tokio::sync::mpsc;

use super::{service, summary};
use crate::{Scope, Update};

/// Every test takes the updates in order, so a spurious change fails the assertion after it.
struct Following {
    updates: mpsc::Receiver<Update>,
    problems: BTreeMap<String, String>,
}

impl Following {
    async fn start(path: &Path) -> (Self, Vec<Event>) {
        let (sender, updates) = mpsc::channel(16);
        tokio::spawn(super::super::follow(path.to_owned(), "node".into(), sender));
        let mut following = Self { updates, problems: BTreeMap::new() };
        let first = following.events().await;
        assert_eq!(following.next().await, Update::Listed);
        (following, first)
    }

    async fn next(&mut self) -> Update {
        let update =
            tokio::time::timeout(Duration::from_secs(30), self.updates.recv()).await.unwrap().unwrap();
        match update.clone() {
            Update::Problem { key, message: Some(message) } => self.problems.insert(key, message),
            Update::Problem { key, message: None } => self.problems.remove(&key),
            _ => None,
        };
        update
    }

    async fn events(&mut self) -> Vec<Event> {
        loop {
            if let Update::Changes(events) = self.next().await {
                return events;
            }
        }
    }

    async fn expect(&mut self, changes: &str, problems: usize) {
        assert_eq!(summary(&self.events().await), changes);
        assert_eq!(self.problems.len(), problems, "{:?}", self.problems);
    }

    async fn expect_problem(&mut self, text: &str) {
        let update = self.next().await;
        assert!(
            matches!(&update, Update::Problem { message: Some(message), .. } if message.contains(text)),
            "{update:?}"
        );
    }
}

fn save(path: &Path, documents: &[&str]) {
    fs::write(path, documents.join("---\n")).unwrap();
}

#[tokio::test]
async fn each_save_is_one_change_with_only_what_changed() {
    let folder = tempfile::tempdir().unwrap();
    let (file, spare) = (folder.path().join("all.yaml"), folder.path().join("spare"));
    save(&file, &[&service("a", 1), &service("b", 2)]);
    let (mut following, first) = Following::start(&file).await;
    assert_eq!(summary(&first), "a:1 b:2");

    save(&file, &[&service("a", 1), &service("b", 3)]);
    following.expect("b:3", 0).await;
    fs::File::open(&file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    following.expect("", 0).await;
    save(&spare, &[&service("b", 3)]);
    fs::rename(&spare, &file).unwrap();
    following.expect("-a", 0).await;

    fs::remove_file(&file).unwrap();
    following.expect_problem("all.yaml").await;
    save(&file, &[&service("b", 4)]);
    following.expect("b:4", 0).await;
}

#[tokio::test]
async fn a_half_written_file_is_not_read() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("all.yaml");
    save(&file, &[&service("a", 1), &service("b", 2)]);
    let (mut following, _) = Following::start(folder.path()).await;

    let mut writer = fs::File::create(&file).unwrap();
    writer.write_all(service("a", 5).as_bytes()).unwrap();
    following.expect_problem("is open for writing").await;
    write!(writer, "---\n{}", service("b", 2)).unwrap();
    drop(writer);
    following.expect("a:5", 0).await;
}

#[tokio::test]
async fn the_last_good_version_stays_in_force() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("all.yaml");
    save(&file, &[&service("a", 1), &service("b", 2)]);
    let (mut following, _) = Following::start(&file).await;

    save(&file, &[&service("a", 70_000), &service("b", 3)]);
    following.expect("b:3", 1).await;
    save(&file, &["kind: [\n", &service("b", 4)]);
    following.expect("b:4", 1).await;
    save(&file, &[&service("b", 4)]);
    following.expect("-a", 0).await;
}

#[tokio::test]
async fn a_bad_policy_isolates_only_until_it_has_a_good_version() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("policy.yaml");
    let save_rules = |rules: &str| {
        let head = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: p}";
        save(&file, &[&format!("{head}\nspec: {{podSelector: {{}}, ingress: [{rules}]}}")]);
    };
    save_rules("{form: []}");
    let (mut following, first) = Following::start(&file).await;
    assert_eq!(first.len(), 1);
    for (rules, events) in [("{form: []}, {}", 1), ("{}", 1), ("{form: []}", 0)] {
        save_rules(rules);
        assert_eq!(following.events().await.len(), events, "{rules}");
    }
}

#[tokio::test]
async fn objects_move_between_files_and_the_last_file_wins() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    save(&path("1.yaml"), &[&service("a", 1)]);
    let (mut following, _) = Following::start(folder.path()).await;

    fs::create_dir(path("sub")).unwrap();
    fs::rename(path("1.yaml"), path("sub/2.yaml")).unwrap();
    following.expect("", 0).await;
    save(&path("1.yaml"), &[&service("a", 9)]);
    following.expect("", 1).await;
    fs::remove_dir_all(path("sub")).unwrap();
    following.expect("a:9", 0).await;
}

#[tokio::test]
async fn a_config_map_swaps_in_one_change() {
    for watched in ["", "all.yaml"] {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let publish = |port| {
            let version = format!("..{port}");
            fs::create_dir(path(&version)).unwrap();
            save(&path(&version).join("all.yaml"), &[&service("a", port)]);
            symlink(&version, path("..data_tmp")).unwrap();
            fs::rename(path("..data_tmp"), path("..data")).unwrap();
        };
        publish(1);
        symlink("..data/all.yaml", path("all.yaml")).unwrap();
        let (mut following, _) = Following::start(&path(watched)).await;
        for port in 2..4 {
            publish(port);
            fs::remove_dir_all(path(&format!("..{}", port - 1))).unwrap();
            following.expect(&format!("a:{port}"), 0).await;
        }
    }
}

#[tokio::test]
async fn a_link_to_a_folder_that_leads_nowhere_deletes_nothing() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (target, link) = (elsewhere.path().join("mounted"), folder.path().join("linked"));
    fs::create_dir(&target).unwrap();
    save(&target.join("all.yaml"), &[&service("a", 1)]);
    symlink(&target, &link).unwrap();
    let (mut following, _) = Following::start(folder.path()).await;

    fs::rename(&target, elsewhere.path().join("away")).unwrap();
    following.expect_problem("linked: No such file").await;
    fs::remove_file(link).unwrap();
    following.expect("-a", 0).await;
}

#[test]
fn what_was_in_force_must_be_readable_or_gone() {
    const POLICY: &str = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: p}, spec: {egress: [{}]}}\n";
    const POD: &str = "{apiVersion: v1, kind: Pod, metadata: {name: a}, status: {podIP: 10.0.0.1}}\n";
    let (folder, state) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let load = |documents: &[&str]| {
        save(&folder.path().join("all.yaml"), documents);
        let loaded = super::super::load_noting(folder.path(), Scope::agent("node"), state.path());
        loaded.map(|loaded| loaded.events.len()).map_err(|error| error.to_string())
    };
    // A mistake that has never hidden anything holds up nothing.
    save(&folder.path().join("stray.yaml"), &["kind: ["]);
    assert_eq!(load(&[POLICY, POD]), Ok(2));
    for (documents, lost) in [
        (["kind: [\n", POD], "NetworkPolicy default/p was in force"),
        ([&POLICY.replace("egress", "egres"), POD], "NetworkPolicy default/p was in force"),
        ([POLICY, &POD.replace("10.0.0.1", "10.0.0")], "Pod default/a was in force"),
        ([POLICY, &POD.replace("Pod", "Pdo")], "Pod default/a was in force"),
    ] {
        let outcome = load(&documents);
        assert!(outcome.as_ref().is_err_and(|error| error.contains(lost)), "{documents:?}: {outcome:?}");
    }
    fs::write(state.path().join("in-force-manifests"), "{").unwrap();
    assert!(load(&[POD]).unwrap_err().contains("cannot read"));
    fs::remove_file(folder.path().join("stray.yaml")).unwrap();
    assert_eq!(load(&[POD]), Ok(1));
    assert_eq!(load(&["kind: ["]), Ok(0));
}
