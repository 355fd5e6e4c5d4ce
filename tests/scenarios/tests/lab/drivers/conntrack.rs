//! The size of netfilter's table, which belongs to the whole machine.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use tidegate_lab::{output_of, tidegate_binary};

const FOLDER: &str = "/proc/sys/net/netfilter/nf_conntrack_";

fn limits_after(flags: &str) -> Result<String> {
    output_of(
        Command::new(tidegate_binary()?).args(["agent", "--init-only"]).args(flags.split_whitespace()),
    )?;
    let names = ["max", "buckets", "tcp_timeout_established", "tcp_timeout_close_wait"];
    let values =
        names.iter().map(|name| Ok(fs::read_to_string(format!("{FOLDER}{name}"))?.trim().to_owned()));
    Ok(values.collect::<Result<Vec<_>>>()?.join(" "))
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn the_settings_take_effect_and_a_default_yields_to_the_operator() -> Result<()> {
    let mounts = fs::read_to_string("/proc/mounts")?;
    ensure!(
        mounts.contains("lowerdir=/machine"),
        "this is not the guest, and the test changes the whole machine"
    );
    // As at boot. In `cargo xtask test` this runs first, and in a longer run an earlier test may hold the module.
    match output_of(Command::new("modprobe").args(["--remove", "nf_conntrack"])) {
        Ok(_) => ensure!(!fs::exists(format!("{FOLDER}max"))?, "conntrack is still loaded"),
        Err(error) => println!("the agent's loading of conntrack is not tried: {error}"),
    }
    let cpus = std::thread::available_parallelism()?.get();
    let given =
        format!("--conntrack-max-per-core={} --conntrack-tcp-timeout-established=2h", (1 << 20) / cpus);
    assert_eq!(limits_after(&given)?, "1048576 262144 7200 3600");
    assert_eq!(limits_after("")?, "1048576 262144 7200 3600");
    assert_eq!(limits_after("--conntrack-max-per-core=1 --conntrack-min=9000")?, "9000 262144 7200 3600");
    assert_eq!(limits_after("--conntrack-max-per-core=0")?, "9000 262144 7200 3600");
    assert_eq!(limits_after("")?, "131072 262144 7200 3600");
    Ok(())
}
