//! Users' text: reads addresses from it, and makes it safe to print.

use std::net::IpAddr;

/// Escapes the characters that could move a terminal's cursor or reorder its text.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Reads an address as Kubernetes does: leading zeros are decimal, and `::ffff:a.b.c.d` is IPv4.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    parse_address_as_written(text).map(|address| address.to_canonical())
}

/// As [`parse_address`], but an IPv4-mapped address stays IPv6.
pub fn parse_address_as_written(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| {
        let without_zeros = text.split_inclusive(['.', ':']).map(|part| {
            let digits = part.trim_end_matches(['.', ':']);
            let zeros = digits.len() - digits.trim_start_matches('0').len();
            &part[zeros.min(digits.len().saturating_sub(1))..]
        });
        without_zeros.collect::<String>().parse().ok()
    })
}
