//! Keeps `frontend_filter` true to `frontends`: a frontend's bit is set before the frontend is written.

use std::io;

use bytemuck::{pod_read_unaligned, try_pod_read_unaligned};
use tidegate_common::filter::{Bit, WORDS};

use super::RawMap;

pub(super) struct Filter(pub RawMap);

impl Filter {
    /// A key of another size is left for `frontends` to refuse.
    pub(super) fn add(&self, key: &[u8]) -> io::Result<()> {
        let Ok(bit) = try_pod_read_unaligned(key).map(|key| Bit::of(&key)) else { return Ok(()) };
        let number = bit.word().to_ne_bytes();
        let word: u64 = self.0.get(&number)?.map_or(0, |word| pod_read_unaligned(&word));
        if word & bit.mask() == 0 { self.0.put(&number, &(word | bit.mask()).to_ne_bytes()) } else { Ok(()) }
    }

    /// Leaves only the bits of these frontends, and at no moment fewer.
    pub(super) fn rebuild(&self, frontends: &RawMap) -> io::Result<()> {
        let mut desired = vec![0_u64; WORDS];
        frontends.visit(|key, _| {
            let bit = Bit::of(&pod_read_unaligned(key));
            desired[bit.word() as usize] |= bit.mask();
        })?;
        self.0.try_visit(|number, word| {
            let desired = desired[pod_read_unaligned::<u32>(number) as usize].to_ne_bytes();
            if word == desired { Ok(()) } else { self.0.put(number, &desired) }
        })
    }
}
