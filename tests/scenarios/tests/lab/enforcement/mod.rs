//! A pod that is isolated stays so whatever happens to its veth, and one that is not is named.

mod node;
mod random;
mod rivals;
mod unenforced;
mod veths;
