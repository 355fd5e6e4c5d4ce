//! An OCI image of one program, as an archive that containerd, Docker, Podman and skopeo read.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::architecture;
use super::archive::{Archiver, place};
use crate::shell::{self, Run};

pub struct Image<'a> {
    /// `REPOSITORY:TAG`.
    pub name: &'a str,
    /// It goes into `/usr/bin`, and is the entrypoint.
    pub program: &'a Path,
    /// The default ones.
    pub arguments: &'a [&'a str],
}

impl Image<'_> {
    pub fn write(&self, archiver: &Archiver, file: &Path) -> Result<()> {
        let scratch = TempDir::with_prefix("tidegate-image-")?;
        let (root, layout) = (scratch.path().join("root"), Layout(&scratch.path().join("layout")));
        let entrypoint = Path::new("/usr/bin").join(self.program.file_name().expect("it is a file"));
        let copy =
            |from: &Path, to: &Path| anyhow::Ok(fs::copy(from, place(&root.join(to.strip_prefix("/")?))?)?);
        copy(self.program, &entrypoint)?;
        for library in shell::libraries(self.program) {
            copy(&library, &library)?;
        }

        let tar = scratch.path().join("layer.tar");
        archiver.tar(&root, &tar)?;
        let unpacked = digest(&tar)?;
        archiver.gzip(&tar)?;
        let layer = layout.add("layer.v1.tar+gzip", &tar.with_extension("tar.gz"))?;
        let config = json!({
            "architecture": architecture()?,
            "os": "linux",
            "config": {"Entrypoint": [entrypoint], "Cmd": self.arguments, "Env": ["PATH=/usr/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [unpacked]},
        });
        let config = layout.add_json("config.v1+json", &config)?;
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type(MANIFEST), "config": config, "layers": [layer]});
        let mut manifest = layout.add_json(MANIFEST, &manifest)?;
        let (_, tag) = self.name.rsplit_once(':').context("the image's name has no tag")?;
        manifest["annotations"] =
            json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": tag});

        layout.write("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
        layout.write("index.json", &json!({"schemaVersion": 2, "manifests": [manifest]}))?;
        // `docker load` reads this one in place of the index.
        let for_docker =
            json!([{"Config": blob(&config), "RepoTags": [self.name], "Layers": [blob(&layer)]}]);
        layout.write("manifest.json", &for_docker)?;
        archiver.tar(layout.0, file)
    }
}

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
