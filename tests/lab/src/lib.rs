//! A small cluster in network namespaces, to run the real agent in.
//!
//! Nothing here has a name on the machine or a route to it, and everything ends with the process.

mod bpffs;
mod netns;
mod process;

pub use bpffs::Bpffs;
pub use netns::Netns;
pub use process::output_of;
