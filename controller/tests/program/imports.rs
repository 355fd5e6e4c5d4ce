//! Dependencies run one way: between crates, and between the modules of a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::checkout;

/// Each crate may use only those of earlier layers.
const LAYERS: [&[&str]; 5] = [
    &["common"],
    &["controller/core", "dataplane-ebpf"],
    &["controller/api", "controller/datapath", "controller/kube"],
    &["controller/explain"],
    &["controller"],
];

type Segments = Vec<String>;

/// The paths that each module of a crate names.
#[derive(Default)]
struct Modules(BTreeMap<Segments, Vec<Segments>>);

impl Modules {
    /// Tests may use anything, and so may the module that keeps released paths.
    fn read(&mut self, folder: &Path, parent: &[String]) {
        for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = file.file_stem().unwrap().to_str().unwrap();
            let own = (!["lib", "main", "mod"].contains(&name)).then(|| name.to_owned());
            let module = Vec::from_iter(parent.iter().cloned().chain(own));
            if ["tests", "released"].contains(&name) {
                continue;
            } else if file.is_dir() {
                self.read(&file, &module);
            } else if file.extension().is_some_and(|it| it == "rs") {
                self.add(module, &fs::read_to_string(&file).unwrap());
            }
        }
    }

    fn add(&mut self, module: Segments, source: &str) {
        collect_paths(source.parse().unwrap(), &[], self.0.entry(module).or_default());
    }

    /// The module that defines what a path names, past any re-export.
    fn resolve(&self, mut module: Segments, path: &[String], depth: usize) -> Segments {
        for (at, segment) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(segment)].concat();
            let mut imports = self.0.get(&module).into_iter().flatten();
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ => match imports.find(|it| at > 0 && depth > 0 && it.last() == Some(segment)) {
                    Some(import) => {
                        return self.resolve(module, &[import, &path[at + 1..]].concat(), depth - 1);
                    }
                    None => break,
                },
            }
        }
        module
    }

    /// The modules that use a sibling which leads back to them. A module stands for all that is inside it.
    fn in_circles(&self) -> BTreeSet<String> {
        let mut edges = BTreeSet::new();
        for (module, paths) in &self.0 {
            for target in paths.iter().map(|path| self.resolve(module.clone(), path, 8)) {
                if let Some(fork) = module.iter().zip(&target).position(|(one, other)| one != other) {
                    edges.insert((module[..=fork].join("::"), target[..=fork].join("::")));
                }
            }
        }
        // An edge of a circle has both a predecessor and a successor.
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            if edges.extract_if(.., |(from, to)| !used.contains(from) || !users.contains(to)).count() == 0 {
                return users;
            }
        }
    }
}

/// Works on tokens, so that it also sees inside macros.
fn collect_paths(tokens: TokenStream, prefix: &[String], paths: &mut Vec<Segments>) {
    let (mut path, mut colons) = (Segments::new(), 0);
    for token in tokens.into_iter().map(Some).chain([None]) {
        match &token {
            Some(TokenTree::Punct(punct)) if punct.as_char() == ':' => {
                colons += 1;
                continue;
            }
            Some(TokenTree::Ident(name)) if colons == 2 => path.push(name.to_string()),
            Some(TokenTree::Group(group)) if colons == 2 && group.delimiter() == Delimiter::Brace => {
                collect_paths(group.stream(), &std::mem::take(&mut path), paths);
            }
            Some(TokenTree::Group(_)) if path == ["tests"] => {}
            _ => {
                paths.extend(Some(std::mem::take(&mut path)).filter(|path| path.len() > 1));
                match token {
                    Some(TokenTree::Ident(name)) => path = [prefix, &[name.to_string()]].concat(),
                    Some(TokenTree::Group(group)) => collect_paths(group.stream(), &[], paths),
                    _ => {}
                }
            }
        }
        colons = 0;
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    for folder in LAYERS.concat() {
        let mut modules = Modules::default();
        modules.read(&checkout().join(folder).join("src"), &[]);
        assert!(modules.0.len() > 5, "{folder} has no source");
        assert_eq!(modules.in_circles(), BTreeSet::new(), "in {folder}");
    }
}

#[test]
fn a_circle_is_found_through_a_re_export_and_a_macro() {
    let mut modules = Modules::default();
    for (module, source) in [
        ("a", "pub use c::Thing;"),
        ("a/b", "use super::{Thing, d::{self, Other}};"),
        ("a/c", "fn f() { select! { crate::a::b::g() } }"),
        ("a/d", "mod tests { use super::b::g; }"),
    ] {
        modules.add(module.split('/').map(String::from).collect(), source);
    }
    assert_eq!(Vec::from_iter(modules.in_circles()), ["a::b", "a::c"]);
}

#[test]
fn a_crate_depends_only_on_earlier_layers() {
    for (layer, folders) in LAYERS.iter().enumerate() {
        let earlier = LAYERS[..layer].concat();
        for folder in *folders {
            let manifest = fs::read_to_string(checkout().join(folder).join("Cargo.toml")).unwrap();
            let ours =
                manifest.lines().filter_map(|line| line.strip_prefix("tidegate-")?.split(['.', ' ']).next());
            for name in ours {
                assert!(earlier.iter().any(|it| it.ends_with(name)), "{folder} depends on tidegate-{name}");
            }
        }
    }
}
