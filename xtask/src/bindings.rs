//! Regenerating libfabric's bindings.

use std::process::Command;

use anyhow::{Context, Result, ensure};

const CRATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/ferrow-libfabric-sys");

const TYPES: &str = "fi_info|fi_context2|fi_cq_data_entry|fi_eq_cm_entry\
    |fid_(fabric|domain|ep|pep|av|cq|eq|mr)";
/// Types that are only ever pointed to, so that all they lead to stays out.
const UNUSED: &str = "fid_(nic|wait|poll|cntr|stx|mc)|fi_(wait|poll|cntr|mr|atomic|collective)_attr\
    |fi_ops_(tagged|atomic|collective)|fid_av_set|fi_av_set_attr";
const CONSTANTS: &str = "FI_(MSG|RMA|READ|WRITE|RECV|SEND|TRANSMIT|REMOTE_(READ|WRITE|CQ_DATA)\
    |COMPLETION|DELIVERY_COMPLETE|CONTEXT2?|RX_CQ_DATA|ORDER_SAS\
    |MR_(LOCAL|VIRT_ADDR|ALLOCATED|PROV_KEY|ENDPOINT)|SOCKADDR(_IN6?)?|GETWAIT|ENABLE\
    |CONNREQ|CONNECTED|SHUTDOWN|E(AGAIN|AVAIL|CANCELED|NODATA|NOSYS))";

/// Runs bindgen on the system's headers, which should be those of libfabric 1.17.
pub(crate) fn regenerate() -> Result<()> {
    let status = Command::new("bindgen")
        .current_dir(CRATE)
        .args(["libfabric.h", "--output=src/bindings.rs", "--rust-target=1.85"])
        .args(["--generate=types,vars", "--with-derive-default", "--no-derive-debug"])
        .args(["--no-doc-comments", "--no-prepend-enum-name", "--use-core", "--wrap-unsafe-ops"])
        .args(["--allowlist-type", TYPES, "--opaque-type", UNUSED, "--allowlist-var", CONSTANTS])
        .status()
        .context("cannot run bindgen; install libclang-dev, and `cargo install bindgen-cli`")?;
    ensure!(status.success(), "bindgen failed; it needs the headers of libfabric-dev");
    Ok(())
}
