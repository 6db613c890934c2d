//! Where providers depart from libfabric's general manual, by their own manuals and source.

pub(crate) type Version = (u16, u16);

pub(crate) const OLDEST_INTERFACE: Version = (1, 11);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quirks {
    /// Under `/sys/class`, where its cards are. A provider that needs none has `None`.
    pub(crate) card_class: Option<&'static str>,
    /// The card does the RMA, and a registration's close ends it. In software a transfer that has
    /// begun goes on until its endpoint closes.
    pub(crate) close_ends_access: bool,
    /// The most connections on one completion queue.
    pub(crate) max_seats: usize,
    /// The peer's process reaches this one's memory itself, so closing an endpoint does not stop it.
    pub(crate) shares_memory: bool,
    /// The first byte of an endpoint's file, if a spin lock guards that and its place is known.
    pub(crate) locked_layout: Option<u8>,
    /// Nothing moves unless the queue is read: no descriptor signals what arrives, and an injected
    /// send stays where it is.
    pub(crate) must_be_polled: bool,
    /// It opens an endpoint of shm inside its own, for peers on the same machine.
    pub(crate) hides_shm: bool,
    /// The version of the interface to ask for.
    pub(crate) interface: Version,
    pub(crate) drain: Drain,
    pub(crate) fork: Fork,
    pub(crate) lending: Lending,
}

/// What must be over before an endpoint closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Drain {
    Needless,
    /// A close may take the endpoint's unread completions with it, and so receives that all share.
    AfterShutdown,
    /// A close or `fi_shutdown` frees a read that has half arrived twice, which corrupts its
    /// queue. Only a socket that ends has it freed once.
    ReadsByCuttingSocket,
}

/// What keeps a fork from moving pages that a card is using.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fork {
    Harmless,
    /// rdma-core, once it is asked. It opens the cards once, for the process that did so alone.
    RdmaCore,
    /// A kernel that copies pinned pages, or else this variable.
    KernelOr(&'static str),
}

/// What makes a registration keep to its permissions, and end as it is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lending {
    Always,
    /// The registrations in the provider's cache allow everything, and stay.
    WithoutCache,
    /// Only by counting events does it know that remote access has ended.
    WithMatchEvents,
    /// Every registration allows remote writing, up to this version.
    NotBefore(Version),
}

impl Lending {
    /// What the user has to provide, if Ferrow cannot see to it.
    pub(crate) fn condition(self) -> Option<String> {
        match self {
            Self::Always => None,
            Self::WithoutCache => Some("FI_MR_CACHE_MAX_COUNT=0".into()),
            Self::WithMatchEvents => Some("FI_CXI_MR_MATCH_EVENTS=1".into()),
            Self::NotBefore((major, minor)) => Some(format!("libfabric {major}.{minor} or later")),
        }
    }
}

impl Quirks {
    pub(crate) fn of(provider: &str, version: Version) -> Self {
        let software = Self {
            card_class: None,
            close_ends_access: false,
            max_seats: 256,
            shares_memory: false,
            locked_layout: None,
            must_be_polled: false,
            hides_shm: false,
            interface: OLDEST_INTERFACE,
            drain: Drain::Needless,
            fork: Fork::Harmless,
            lending: Lending::Always,
        };
        let card = Self { card_class: Some("infiniband"), ..software };
        match provider {
            // Without a descriptor, each read of the queue passes all its sockets to poll(2).
            "tcp" if version < (1, 18) => {
                Self { max_seats: 64, drain: Drain::ReadsByCuttingSocket, ..software }
            }
            "net" if version < (1, 18) => Self { drain: Drain::ReadsByCuttingSocket, ..software },
            // Each domain clears 17 MB.
            "tcp" | "net" => Self { max_seats: 1024, ..software },
            "udp" | "sm2" => Self { max_seats: 1, ..software },
            "sockets" => Self { max_seats: 1, must_be_polled: true, ..software },
            "shm" => Self {
                max_seats: 1,
                shares_memory: true,
                locked_layout: match version {
                    (1, 15) => Some(2),
                    (1, 16) => Some(3),
                    (1, 17 | 18) => Some(4),
                    (1, 19) => Some(5),
                    _ => None,
                },
                ..software
            },
            "verbs" => Self {
                close_ends_access: true,
                drain: Drain::AfterShutdown,
                fork: Fork::RdmaCore,
                lending: Lending::WithoutCache,
                ..card
            },
            "cxi" => Self {
                card_class: Some("cxi"),
                close_ends_access: true,
                fork: Fork::KernelOr("CXI_FORK_SAFE"),
                lending: Lending::WithMatchEvents,
                ..card
            },
            "efa" => Self {
                hides_shm: true,
                // For a caller of an earlier one, it leaves the RDMA of older cards off.
                interface: version.min((1, 18)),
                fork: Fork::RdmaCore,
                lending: match ((1, 21)..(2, 5)).contains(&version) {
                    true => Lending::NotBefore((2, 5)),
                    false => Lending::Always,
                },
                ..card
            },
            // Nothing is known of it, so nothing is shared.
            _ => Self { max_seats: 1, ..card },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn efa_lends_nothing_in_the_versions_that_let_a_peer_write_to_it() {
        let versions = [(1, 20), (1, 21), (2, 0), (2, 4), (2, 5)];
        let lends = versions.map(|version| Quirks::of("efa", version).lending == Lending::Always);
        assert_eq!(lends, [true, false, false, false, true]);
    }

    #[test]
    fn the_lock_of_shm_is_touched_only_where_its_place_is_known() {
        let versions = [(1, 14), (1, 15), (1, 19), (1, 20), (2, 17)];
        let known = versions.map(|version| Quirks::of("shm", version).locked_layout.is_some());
        assert_eq!(known, [false, true, true, false, false]);
    }
}
