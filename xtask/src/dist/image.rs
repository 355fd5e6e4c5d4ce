//! An OCI image of one program, as an archive that containerd, Docker, Podman and skopeo read.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::archive::{Archiver, place};
use crate::arch::Arch;
use crate::shell::{self, Run};

pub struct Image<'a> {
    /// `REPOSITORY:TAG`.
    pub name: &'a str,
    /// One for each processor. It goes into `/usr/bin`, and is the entrypoint.
    pub programs: &'a [(Arch, PathBuf)],
    /// The default ones.
    pub arguments: &'a [&'a str],
}

impl Image<'_> {
    pub fn write(&self, archiver: &Archiver, file: &Path) -> Result<()> {
        let scratch = TempDir::with_prefix("tidegate-image-")?;
        let layout = Layout(scratch.path());
        let add = |(arch, program): &(Arch, PathBuf)| self.add_variant(archiver, &layout, *arch, program);
        let (manifests, for_docker): (Vec<_>, Vec<_>) =
            self.programs.iter().map(add).collect::<Result<_>>()?;
        let mut named = match &manifests[..] {
            [only] => only.clone(),
            _ => {
                let index =
                    json!({"schemaVersion": 2, "mediaType": media_type(INDEX), "manifests": manifests});
                layout.add_json(INDEX, &index)?
            }
        };
        let (_, tag) = self.name.rsplit_once(':').context("the image's name has no tag")?;
        named["annotations"] =
            json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": tag});

        layout.write("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
        layout.write("index.json", &json!({"schemaVersion": 2, "manifests": [named]}))?;
        // `docker load` reads this one in place of the index, and knows one processor for a name.
        if for_docker.len() == 1 {
            layout.write("manifest.json", &for_docker.into())?;
        }
        archiver.tar(layout.0, file)
    }

    /// Returns its manifest's descriptor, and the same for Docker.
    fn add_variant(
        &self,
        archiver: &Archiver,
        layout: &Layout,
        arch: Arch,
        program: &Path,
    ) -> Result<(Value, Value)> {
        let scratch = TempDir::with_prefix("tidegate-layer-")?;
        let (root, tar) = (scratch.path().join("root"), scratch.path().join("layer.tar"));
        let entrypoint = Path::new("/usr/bin").join(program.file_name().expect("it is a file"));
        let copy =
            |from: &Path, to: &Path| anyhow::Ok(fs::copy(from, place(&root.join(to.strip_prefix("/")?))?)?);
        copy(program, &entrypoint)?;
        for library in shell::libraries(program) {
            copy(&library, &library)?;
        }

        archiver.tar(&root, &tar)?;
        let unpacked = digest(&tar)?;
        archiver.gzip(&tar)?;
        let layer = layout.add("layer.v1.tar+gzip", &tar.with_extension("tar.gz"))?;
        let config = json!({
            "architecture": arch.name(),
            "os": "linux",
            "config": {"Entrypoint": [entrypoint], "Cmd": self.arguments, "Env": ["PATH=/usr/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [unpacked]},
        });
        let config = layout.add_json("config.v1+json", &config)?;
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type(MANIFEST), "config": config, "layers": [layer]});
        let mut manifest = layout.add_json(MANIFEST, &manifest)?;
        manifest["platform"] = json!({"architecture": arch.name(), "os": "linux"});
        Ok((manifest, json!({"Config": blob(&config), "RepoTags": [self.name], "Layers": [blob(&layer)]})))
    }
}

const INDEX: &str = "index.v1+json";
const MANIFEST: &str = "manifest.v1+json";

struct Layout<'a>(&'a Path);

impl Layout<'_> {
    /// Moves a file among the blobs, and returns its descriptor.
    fn add(&self, kind: &str, file: &Path) -> Result<Value> {
        let descriptor = json!({"mediaType": media_type(kind), "digest": digest(file)?, "size": fs::metadata(file)?.len()});
        fs::rename(file, place(&self.0.join(blob(&descriptor)))?)?;
        Ok(descriptor)
    }

    fn add_json(&self, kind: &str, value: &Value) -> Result<Value> {
        self.write("draft", value)?;
        self.add(kind, &self.0.join("draft"))
    }

    fn write(&self, name: &str, value: &Value) -> Result<()> {
        Ok(fs::write(self.0.join(name), value.to_string())?)
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn blob(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

fn digest(file: &Path) -> Result<String> {
    let line = shell::command("sha256sum").stdin(fs::File::open(file)?).read()?;
    Ok(format!("sha256:{}", line.trim_end_matches([' ', '-', '\n'])))
}

/// skopeo picks from the index as a runtime would.
#[test]
fn each_processor_gets_its_own_program() -> Result<()> {
    let folder = TempDir::new()?;
    let program = |arch: Arch| {
        let file = folder.path().join(arch.name());
        fs::write(&file, "").map(|()| (arch, file))
    };
    let (programs, file) = ([program(Arch::Amd64)?, program(Arch::Arm64)?], folder.path().join("image.tar"));
    let archiver = Archiver::new(super::Effort::Quick)?;
    Image { name: "localhost/both:1", programs: &programs, arguments: &[] }.write(&archiver, &file)?;
    for arch in ["amd64", "arm64"] {
        let mut skopeo = shell::command("skopeo");
        skopeo.args([
            "--override-arch",
            arch,
            "inspect",
            "--config",
            &format!("oci-archive:{}", file.display()),
        ]);
        let config: Value = serde_json::from_str(&skopeo.read()?)?;
        assert_eq!(config["architecture"], arch);
        assert_eq!(config["config"]["Entrypoint"], json!([format!("/usr/bin/{arch}")]));
    }
    Ok(())
}
