//! A response whose body is yet to be read.

use std::time::Duration;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Json,
    Protobuf,
}

pub(super) struct Answer<R> {
    pub body: R,
    pub encoding: Encoding,
    /// For each read.
    pub timeout: Duration,
}
