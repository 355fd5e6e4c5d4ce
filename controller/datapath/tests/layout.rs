//! The maps in the kernel programs are those of the registry, and those that `layouts/` records for their version.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use aya::maps::MapType;
use serde_json::Value;
use tidegate_common::LAYOUT_VERSION;
use tidegate_common::maps::{self, Handover, Kind};
use tidegate_datapath::bpf::map_names;

const OBJECT: &str = concat!(env!("OUT_DIR"), "/dataplane.o");

/// The object's BTF, as bpftool prints it.
struct Types(Vec<Value>);

impl Types {
    fn read() -> Self {
        let dump = Command::new("bpftool").args(["--json", "btf", "dump", "file", OBJECT]).output();
        let dump = dump.expect("bpftool is missing: run `cargo xtask setup`");
        let dump: Value = serde_json::from_slice(&dump.stdout).unwrap();
        Self(dump["types"].as_array().expect("the object has BTF").clone())
    }

    /// The type that a variable, a member, a pointer or an array refers to.
    fn of(&self, item: &Value) -> &Value {
        self.0.iter().find(|found| found["id"] == item["type_id"]).unwrap_or(&Value::Null)
    }

    /// One line for each number or array of numbers in a type.
    fn describe(&self, text: &mut String, path: &str, bits: u64, kind: &Value) {
        let name = |item: &Value| item["name"].as_str().unwrap().to_owned();
        let leaf = match kind["kind"].as_str() {
            None => return,
            Some("STRUCT") => {
                for member in kind["members"].as_array().unwrap() {
                    let bits = bits + member["bits_offset"].as_u64().unwrap();
                    self.describe(text, &format!("{path}.{}", name(member)), bits, self.of(member));
                }
                return;
            }
            Some("INT") => name(kind),
            Some("ARRAY") if self.of(kind)["kind"] == "INT" => {
                format!("[{}; {}]", name(self.of(kind)), kind["nr_elems"])
            }
            Some("ARRAY") => {
                let path = format!("{path}[{} of {} bytes]", kind["nr_elems"], self.of(kind)["size"]);
                return self.describe(text, &path, bits, self.of(kind));
            }
            Some(other) => panic!("{path} is a {other}, which this test cannot describe yet"),
        };
        writeln!(text, "  {:>3} {path}: {leaf}", bits / 8).unwrap();
    }

    fn describe_map(&self, text: &mut String, name: &str) {
        let variable = self.0.iter().find(|found| found["kind"] == "VAR" && found["name"] == name).unwrap();
        let members = self.of(variable)["members"].as_array().unwrap();
        // Each is a pointer: to a type, or to an array whose length is the number meant.
        let field = |field| self.of(self.of(members.iter().find(|member| member["name"] == field).unwrap()));
        let number = |name| field(name)["nr_elems"].as_u64().unwrap();
        write!(text, "{name}: type {}, flags {}", number("type"), number("map_flags")).unwrap();
        // An array's length is no capacity: the programs count on it. Those of the flow table and of `paths` they are told.
        if [MapType::Array as u64, MapType::PerCpuArray as u64].contains(&number("type"))
            && ![maps::FLOW_TABLE.name, maps::PATHS.name].contains(&name)
        {
            write!(text, ", length {}", number("max_entries")).unwrap();
        }
        let size = |name| field(name)["size"].as_u64().unwrap_or(0);
        writeln!(text, ", key {} bytes, value {} bytes", size("key"), size("value")).unwrap();
        ["key", "value"].into_iter().for_each(|part| self.describe(text, part, 0, field(part)));
    }
}

fn describe_maps(names: Vec<&str>) -> String {
    let (types, mut built) = (Types::read(), String::new());
    names.into_iter().for_each(|name| types.describe_map(&mut built, name));
    built
}

#[test]
fn the_registry_has_each_map_of_the_programs_with_its_capacity() {
    let object = aya_obj::Object::parse(&std::fs::read(OBJECT).unwrap()).unwrap();
    // The compiler and aya-log make maps of their own.
    let is_ours = |name: &str| {
        [maps::HAZARDS.name, maps::DSR_IS_ON.name].contains(&name)
            || !(name.starts_with('.') || name == "AYA_LOGS")
    };
    let built = object.maps.iter().filter(|(name, _)| is_ours(name));
    let built = BTreeMap::from_iter(built.map(|(name, map)| (name.clone(), map.max_entries() as usize)));

    // The loader sizes the shares of layout 1 and the outgoing maps, if they are needed.
    let mut registered = BTreeMap::new();
    for map in maps::ALL {
        let capacity = if map.kind == Kind::FlowShare { 1 } else { map.capacity };
        assert_eq!(registered.insert(map.name.to_owned(), capacity), None, "{} has two rows", map.name);
        if matches!(map.handover, Handover::Doubled(_)) || *map == maps::FLOW_TABLE {
            registered.insert(format!("outgoing_{}", map.name), 1);
        }
    }
    assert_eq!(built, registered, "the programs (left) differ from common/src/maps.rs (right)");
}

/// An upgrade and a rollback run these programs over that layout's pins.
#[test]
fn the_programs_still_have_every_map_of_layout_1() {
    let recorded = by_map(include_str!("layouts/1.txt"));
    let names = recorded.iter().map(|map| map.split_once(':').unwrap().0).collect();
    assert_eq!(by_map(&describe_maps(names)), recorded);
}

#[test]
fn no_map_changes_unless_the_layout_version_does() {
    let mut names: Vec<_> = map_names().collect();
    names.sort_unstable();
    let built = describe_maps(names);
    let record = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/layouts/{LAYOUT_VERSION}.txt"));
    let Ok(recorded) = std::fs::read_to_string(&record) else {
        panic!("layout {LAYOUT_VERSION} has no record. Save this as {}:\n{built}", record.display());
    };
    let (recorded, built) = (by_map(&recorded), by_map(&built));
    if let Some(changed) = recorded.iter().find(|map| !built.contains(map)) {
        panic!(
            "this map of layout {LAYOUT_VERSION} has changed or gone. Leave its record alone: raise \
             LAYOUT_VERSION and migrate, as docs/maps.md says:\n{changed}"
        );
    }
    if let Some(added) = built.iter().find(|map| !recorded.contains(map)) {
        panic!("if earlier releases can ignore this new map, add it to {}:\n{added}", record.display());
    }
}

/// A map's fields are indented under it.
fn by_map(text: &str) -> Vec<String> {
    let lines = Vec::from_iter(text.lines());
    lines.chunk_by(|_, next| next.starts_with(' ')).map(|map| map.join("\n")).collect()
}
