//! The reactor and the transport, on real providers.
//!
//! With `FERROW_LIBFABRIC` they run on another library. The tests of tcp have `tcp` in their names.
//! Those of verbs need an RDMA card at [`VERBS`], which `cargo xtask verbs` gives them.

const VERBS: &str = "ofi+verbs://10.77.0.1:0";

/// Makes a module with one test of `$story` for each provider and type of endpoint.
macro_rules! on_every_provider {
    ($($story:ident),* $(,)?) => {$(
        mod $story {
            on_every_provider!(@ $story: tcp_msg "ofi+tcp", tcp_rdm "ofi+tcp+rdm", shm "ofi+shm",
                sockets_msg "ofi+sockets", sockets_rdm "ofi+sockets+rdm");

            #[test]
            #[ignore = "cargo xtask verbs runs it"]
            fn verbs() {
                super::$story(&crate::VERBS.parse().unwrap());
            }
        }
    )*};
    (@ $story:ident: $($name:ident $scheme:literal),*) => {$(
        #[test]
        fn $name() {
            super::$story(&concat!($scheme, "://127.0.0.1:0").parse().unwrap());
        }
    )*};
}

mod addresses;
mod conformance;
mod counts;
mod cuts;
mod process;
mod reactor;
mod rma;
mod sharing;

/// Bytes that no other size gives.
fn noise(bytes: usize) -> bytes::Bytes {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut noise);
    noise.into()
}

/// A stage with a client and a server.
fn pair(
    builder: &dyn ferrow_core::TransportFactory,
) -> (ferrow_testkit::Stage, [ferrow_testkit::NodeId; 2]) {
    let mut stage = ferrow_testkit::Stage::new(ferrow_testkit::RealTime);
    let nodes = [(); 2].map(|()| stage.add(builder.create().unwrap()));
    (stage, nodes)
}
