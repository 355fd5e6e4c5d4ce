//! Tidegate's kernel programs. Start reading at `hook/`. A module uses only those that come after it:
//!
//! ```text
//! hook > flow_cache > dsr > host_dnat, host_routing > forward > conntrack, observe, reject, dns, upper
//!      > history, policy, nat > route, route_cache > service > scheduler, names, older, parse, crc > kernel
//!      > packet > action, checksum, wire
//! ```
//!
//! The verifier of Linux 6.1 shapes this code. Frames share 512 bytes of stack, so large values are
//! filled in through `&mut`. A function that is not inlined takes at most five arguments, and returns
//! what fits one register. Every loop has a constant bound.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]
// For compare-and-swap, and for reading the context.
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch, core_intrinsics), allow(internal_features))]

cfg_select! {
    target_arch = "bpf" => {
        mod action;
        mod checksum;
        mod conntrack;
        mod crc;
        mod dns;
        mod dsr;
        mod flow_cache;
        mod forward;
        mod history;
        mod hook;
        mod host_dnat;
        mod host_routing;
        #[allow(unsafe_code)]
        mod kernel;
        mod names;
        mod nat;
        mod observe;
        mod older;
        mod packet;
        mod parse;
        mod policy;
        mod reject;
        mod route;
        mod route_cache;
        mod scheduler;
        mod service;
        mod upper;
        mod wire;
    }
    _ => {
        fn main() -> std::process::ExitCode {
            eprintln!("These programs run in the kernel. Building `tidegate` compiles and embeds them.");
            std::process::ExitCode::FAILURE
        }
    }
}
