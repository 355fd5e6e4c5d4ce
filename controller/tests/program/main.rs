//! The program and its source, with no root and no kernel.

mod explain;
mod imports;
mod manual;
mod older_agent;
mod plan;
mod released;
mod ways_in;

use std::path::Path;

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}
