//! Tools for testing a [`Transport`](ferrow_core::Transport), ours or yours.
//!
//! [`check_conformance`] holds any transport to the trait's contract. A [`scenario`] holds it to
//! its delivery promise through generated faults. A [`Simulator`] runs the real protocol over a
//! seeded network with faults, in virtual time. A [`Stage`] drives several transports on one
//! thread, in either kind of time:
//!
//! ```
//! use ferrow_testkit::{Faults, Simulator, Stage};
//!
//! let simulator = Simulator::new(7);
//! simulator.set_faults(Faults::default().cut_every(300..3000));
//! let mut stage = Stage::new(simulator.clone());
//! let [server, client] = [(); 2].map(|()| stage.add(simulator.transport()));
//! let (outgoing, incoming) = stage.join(client, server, &"sim://server:1".parse()?);
//!
//! stage[client].transport.send(outgoing, (&[7; 100_000]).into(), None)?;
//! stage.until("the message arrives", |stage| stage[server].received(incoming).len() == 1);
//! assert!(stage[client].transport.counters(outgoing).unwrap().reconnects > 30);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod alignment;
mod clock;
mod conformance;
mod mutants;
mod node;
mod pattern;
mod proxy;
pub mod scenario;
mod simulator;
mod stage;

pub use clock::{Clock, RealTime};
pub use conformance::{check_alignment, check_conformance};
pub use ferrow_wire::Settings;
pub use mutants::check_mutants;
pub use node::Node;
pub use pattern::pattern;
pub use proxy::{Cut, Proxy};
pub use simulator::{Faults, Host, Simulator};
pub use stage::{NodeId, Stage};
