//! `tidegate ask` and `tidegate attached`, which `kubectl tidegate` runs in an agent's pod.

use std::io::{self, BufRead, Read};

use anyhow::Result;
use tidegate_api::{Client, MAX_REQUEST_BYTES};

use crate::config::Folders;

pub fn ask(folders: &Folders) -> Result<()> {
    let mut line = String::new();
    io::stdin().lock().take(MAX_REQUEST_BYTES).read_line(&mut line)?;
    Client::new(&folders.state_dir).pass_on(&line, &mut io::stdout().lock())
}

/// A container runtime does not stop a program whose user has left. It only closes its standard input.
pub fn exit_when_input_closes() {
    std::thread::spawn(|| {
        // An error is an end too.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
}
