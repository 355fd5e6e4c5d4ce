//! Longest-prefix matching over a sorted map, bit for bit as the kernel's tries do it.

use std::collections::BTreeMap;
use std::iter;
use std::net::IpAddr;

use bytemuck::{Pod, bytes_of, bytes_of_mut, pod_read_unaligned};
use ipnet::IpNet;
use tidegate_common::{
    Address, FrontendClient, FrontendKey, Network, NetworkKey, RuleKey, RuleMatch, SourceRangeKey,
};

const LENGTH_BYTES: usize = size_of::<u32>();

/// A length in bits, then the data. Bits past the length are zero, and keys sort by data, then length.
pub(crate) trait Prefix: Pod + Ord {
    /// The number of leading bits that are part of every prefix.
    const HEAD_BITS: u32;

    fn length(&self) -> u32 {
        pod_read_unaligned(&bytes_of(self)[..LENGTH_BYTES])
    }

    fn truncated(mut self, length: u32) -> Self {
        let (stored_length, data) = bytes_of_mut(&mut self).split_at_mut(LENGTH_BYTES);
        stored_length.copy_from_slice(&length.to_ne_bytes());
        if let Some((partial, rest)) = data[length as usize / 8..].split_first_mut() {
            *partial &= !(u8::MAX >> (length % 8));
            rest.fill(0);
        }
        self
    }

    fn parent(self) -> Option<Self> {
        (self.length() > Self::HEAD_BITS).then(|| self.truncated(self.length() - 1))
    }

    fn shared_bits(&self, other: &Self) -> u32 {
        let differences = iter::zip(bytes_of(self), bytes_of(other)).skip(LENGTH_BYTES).map(|(a, b)| a ^ b);
        let first = iter::zip(0.., differences).find(|&(_, difference)| difference != 0);
        let equal = first.map_or(u32::MAX, |(byte, difference)| 8 * byte + difference.leading_zeros());
        equal.min(self.length()).min(other.length())
    }

    fn covers(&self, other: &Self) -> bool {
        self.shared_bits(other) == self.length()
    }
}

impl Prefix for NetworkKey {
    const HEAD_BITS: u32 = Network::HEAD_BITS;
}

impl Prefix for RuleKey {
    const HEAD_BITS: u32 = RuleMatch::PEER_BITS;
}

impl Prefix for SourceRangeKey {
    const HEAD_BITS: u32 = FrontendClient::HEAD_BITS;
}

/// The entries that cover `key`, its own included, longest first.
pub(crate) fn covering<K: Prefix, V>(map: &BTreeMap<K, V>, key: K) -> impl Iterator<Item = (&K, &V)> {
    let mut next = Some(key);
    iter::from_fn(move || {
        loop {
            let key = next?;
            let (nearest, value) = map.range(..=key).next_back()?;
            let shared = nearest.shared_bits(&key);
            if shared == nearest.length() {
                next = nearest.parent();
                return Some((nearest, value));
            }
            // Any prefix that covers the key sorts before `nearest`, and so covers that too.
            next = (shared >= K::HEAD_BITS).then(|| key.truncated(shared));
        }
    })
}

pub(crate) fn longest_match<K: Prefix, V>(map: &BTreeMap<K, V>, key: K) -> Option<&V> {
    covering(map, key).next().map(|(_, value)| value)
}

/// The keys that `key` covers, itself included.
pub(crate) fn within<K: Prefix, V>(map: &BTreeMap<K, V>, key: K) -> impl Iterator<Item = K> {
    map.range(key..).map(|(inner, _)| *inner).take_while(move |inner| key.covers(inner))
}

pub(crate) fn host_key(address: IpAddr) -> NetworkKey {
    NetworkKey { prefix_len: Network::BITS, data: Network::of(&address.into()) }
}

/// `::ffff:10.0.0.0/104` gets the key of `10.0.0.0/8`, which is how Kubernetes reads it.
pub(crate) fn network_key(network: IpNet) -> NetworkKey {
    let host_bits = network.max_prefix_len() - network.prefix_len();
    host_key(network.network()).truncated(Network::BITS - u32::from(host_bits))
}

pub(crate) fn source_range_key(frontend: FrontendKey, range: NetworkKey) -> SourceRangeKey {
    SourceRangeKey {
        prefix_len: FrontendClient::HEAD_BITS + (range.prefix_len - Network::HEAD_BITS),
        data: FrontendClient { frontend, client: range.data.address },
    }
}

/// Covers every source range of a frontend.
pub(crate) fn all_source_ranges(frontend: FrontendKey) -> SourceRangeKey {
    let data = FrontendClient { frontend, client: Address::NONE };
    SourceRangeKey { prefix_len: FrontendClient::HEAD_BITS, data }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_agree_with_a_linear_scan() {
        let networks = [
            "0.0.0.0/0",
            "10.0.0.0/8",
            "10.0.0.0/9",
            "10.0.0.0/32",
            "10.1.0.0/16",
            "10.1.2.2/31",
            "10.1.2.3/32",
            "10.128.0.0/9",
            "11.0.0.0/8",
            "255.255.255.255/32",
            "::/0",
            "::/64",
            "fd00::/8",
            "fd00::1/128",
        ]
        .map(|text| text.parse::<IpNet>().unwrap());
        for stride in 1..4 {
            let map: BTreeMap<_, _> =
                networks.iter().step_by(stride).map(|&net| (network_key(net), net)).collect();
            for net in networks {
                let found: Vec<_> = covering(&map, network_key(net)).map(|(_, outer)| outer).collect();
                assert_eq!(
                    found,
                    map.values().rev().filter(|outer| outer.contains(&net)).collect::<Vec<_>>()
                );
                let found: Vec<_> = within(&map, network_key(net)).map(|key| &map[&key]).collect();
                assert_eq!(found, map.values().filter(|inner| net.contains(*inner)).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn every_spelling_of_a_network_has_one_key() {
        for text in ["10.0.0.0/8", "10.1.2.3/8", "::ffff:10.0.0.0/104"] {
            assert_eq!(network_key(text.parse().unwrap()), NetworkKey::new([10, 0, 0, 0].into(), 8));
        }
    }
}
