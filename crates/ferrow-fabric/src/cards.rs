//! Choosing among a provider's cards.

use std::net::IpAddr;
use std::path::Path;
use std::{env, io};

use crate::raw::Card;

/// Names the card to use.
const VARIABLE: &str = "FERROW_FABRIC_CARD";

/// The kernel's name for it. A provider may add the type of endpoint, as in `rdmap0s6-rdm`.
pub(crate) fn name(card: &Card) -> &str {
    let suffixes = ["-rdm", "-dgrm", "-dgram", "-xrc"];
    suffixes.iter().find_map(|suffix| card.domain.strip_suffix(suffix)).unwrap_or(&card.domain)
}

/// All of `cards`, or only the one that the user has named.
pub(crate) fn allowed(cards: impl Iterator<Item = Card>) -> io::Result<Vec<Card>> {
    let wanted = env::var_os(VARIABLE).unwrap_or_default();
    named(cards.collect(), wanted.to_string_lossy().trim())
}

fn named(cards: Vec<Card>, wanted: &str) -> io::Result<Vec<Card>> {
    let is_wanted = |card: &Card| ["", name(card), &card.domain].contains(&wanted);
    if cards.iter().any(is_wanted) {
        return Ok(cards.into_iter().filter(is_wanted).collect());
    }
    let mut names = Vec::from_iter(cards.iter().map(name));
    names.sort_unstable();
    names.dedup();
    let problem = format!("{VARIABLE} names {wanted:?}, but the provider has {}", names.join(", "));
    Err(io::Error::new(io::ErrorKind::NotFound, problem))
}

/// Whether `card` is on the same NUMA node as this thread.
pub(crate) fn is_near(class: &str, card: &Card) -> bool {
    ferrow_os::is_near(&Path::new("/sys/class").join(class).join(name(card)).join("device"))
}

/// The card that has the address `own`, or else a near one, or else the first.
pub(crate) fn choose(
    cards: &[Card],
    own: IpAddr,
    is_near: impl Fn(&Card) -> bool,
) -> Option<&Card> {
    let is_usable = |card: &&Card| match card.ip {
        Some(IpAddr::V6(ip)) => own.is_ipv6() && !ip.is_unicast_link_local(),
        Some(IpAddr::V4(_)) => own.is_ipv4(),
        None => true,
    };
    cards.iter().filter(is_usable).min_by_key(|card| (card.ip != Some(own), !is_near(card)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards() -> Vec<Card> {
        let all = [("a", "fe80::1"), ("a", "10.0.0.1"), ("b-rdm", "10.0.1.1"), ("c", "fd00::1")];
        all.map(|(name, ip)| Card { domain: name.into(), ip: ip.parse().ok() }).into()
    }

    #[test]
    fn an_address_counts_before_nearness_and_nearness_before_order() {
        let cards = cards();
        for (own, near, expected) in [
            ("10.0.0.1", "b", "a"),
            ("10.0.1.1", "a", "b"),
            ("192.168.0.1", "b", "b"),
            ("192.168.0.1", "c", "a"),
            ("::1", "a", "c"),
        ] {
            let chosen = choose(&cards, own.parse().unwrap(), |card| name(card) == near);
            assert_eq!(name(chosen.unwrap()), expected, "from {own}, near {near}");
        }
    }

    #[test]
    fn a_name_leaves_one_card_and_a_wrong_one_lists_them() {
        assert_eq!(named(cards(), "").unwrap(), cards());
        assert_eq!(named(cards(), "b").unwrap(), cards()[2..3]);
        let refusal = named(cards(), "mlx5_0").unwrap_err().to_string();
        assert!(refusal.ends_with("names \"mlx5_0\", but the provider has a, b, c"), "{refusal}");
    }
}
