//! The short soak. `cargo xtask soak` runs the long ones.

use tidegate_scenarios::soak::Case;

#[test]
fn a_soak_with_small_tables_loses_no_more_than_kube_proxy() -> anyhow::Result<()> {
    let report = Case::Small.plan(None).run()?;
    print!("{report}");
    report.judge()
}
