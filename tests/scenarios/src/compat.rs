//! Released names of what has since been renamed.

use crate::soak::Case;

#[doc(hidden)]
impl Case {
    pub const T1: Self = Self::AfterBusyDns;
    pub const T2: Self = Self::DnsPod;
    pub const T3: Self = Self::UdpSourcePorts;
    pub const T4: Self = Self::BackendTimeWait;
}

#[test]
fn a_released_case_name_still_selects_its_case() {
    for (name, case) in [("t1", Case::T1), ("t2", Case::T2), ("t3", Case::T3), ("t4", Case::T4)] {
        assert_eq!(clap::ValueEnum::from_str(name, false), Ok(case));
    }
}
