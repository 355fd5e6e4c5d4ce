//! Prints where a conda client with no settings finds conda-forge.

use rattler_conda_types::{Channel, ChannelConfig};

fn main() -> anyhow::Result<()> {
    let settings = ChannelConfig::default_with_root_dir(std::env::current_dir()?);
    println!("{}", Channel::from_str("conda-forge", &settings)?.base_url);
    Ok(())
}
