//! Where providers depart from libfabric's general manual, by their own manuals and source.

use std::ops::Range;
use std::{env, io};

type Version = (u16, u16);

#[derive(Debug)]
pub(crate) struct Quirks {
    /// The peer's process reaches this one's memory itself, so closing an endpoint does not stop it.
    pub(crate) shares_memory: bool,
    /// Nothing moves unless the queue is read: no descriptor signals what arrives, and an injected
    /// send stays where it is.
    pub(crate) must_be_polled: bool,
    /// The cards are opened once, and only the process that did so may use them.
    pub(crate) ends_at_fork: bool,
    lending: Lending,
}

/// When a registration keeps to its permissions, and ends as it is closed.
#[derive(Debug)]
enum Lending {
    Always,
    With { variable: &'static str, value: &'static str },
    Outside(Range<Version>),
}

impl Quirks {
    pub(crate) fn of(provider: &str) -> Self {
        let none = Self {
            shares_memory: false,
            must_be_polled: false,
            ends_at_fork: false,
            lending: Lending::Always,
        };
        let with = |variable, value| Lending::With { variable, value };
        match provider {
            "shm" => Self { shares_memory: true, ..none },
            "sockets" => Self { must_be_polled: true, ..none },
            // The registrations in its cache allow everything, and stay.
            "verbs" => {
                Self { lending: with("FI_MR_CACHE_MAX_COUNT", "0"), ends_at_fork: true, ..none }
            }
            // Only by counting events does it know that remote access has ended.
            "cxi" => Self { lending: with("FI_CXI_MR_MATCH_EVENTS", "1"), ..none },
            // These versions add remote writing to every registration.
            "efa" => Self { lending: Lending::Outside((1, 21)..(2, 5)), ..none },
            _ => none,
        }
    }

    /// Whether memory may be lent to a peer, under this version of the library.
    pub(crate) fn check_lending(&self, version: Version) -> io::Result<()> {
        let condition = match &self.lending {
            Lending::With { variable, value } if env::var(variable).as_deref() != Ok(value) => {
                format!("{variable}={value}")
            }
            Lending::Outside(faulty) if faulty.contains(&version) => {
                format!("libfabric {}.{} or later", faulty.end.0, faulty.end.1)
            }
            _ => return Ok(()),
        };
        let problem = format!("this provider lends memory to a peer safely only with {condition}");
        Err(io::Error::new(io::ErrorKind::Unsupported, problem))
    }
}

#[cfg(test)]
mod tests {
    use super::Quirks;

    #[test]
    fn efa_lends_nothing_in_the_versions_that_let_a_peer_write_to_it() {
        let versions = [(1, 20), (1, 21), (2, 0), (2, 4), (2, 5)];
        let lends = versions.map(|version| Quirks::of("efa").check_lending(version).is_ok());
        assert_eq!(lends, [true, false, false, false, true]);
    }

    #[test]
    fn a_refusal_to_lend_names_what_would_allow_it() {
        for (provider, remedy) in [("cxi", "FI_CXI_MR_MATCH_EVENTS=1"), ("efa", "2.5 or later")] {
            let refusal = Quirks::of(provider).check_lending((2, 1)).unwrap_err();
            assert!(refusal.to_string().ends_with(remedy), "{refusal}");
        }
    }
}
