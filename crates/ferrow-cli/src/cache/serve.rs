//! `ferrow cache serve`.

use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ferrow::cache::{Server, ServerBuilder, ServerInfo, local_address, local_directory};
use ferrow::text;
use ferrow::{Address, Secret, Transport, TransportFactory, Transports};
use ferrow_os::memory_limit;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Group;
use tracing::level_filters::LevelFilter;

use crate::failure::{Help, with_help};
use crate::secret::SecretFlags;
use crate::{duration, output, signals, size};

/// Below this a budget is far more likely to lack its unit than to be meant.
const SMALLEST_BUDGET: u64 = 64 << 10;

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Listen here too, beside the local socket; port 0 picks a free port. May be repeated
    #[arg(long, value_name = "ADDR")]
    listen: Vec<Address>,
    /// The most memory that caches may hold: a size such as 8GiB, or a share of what this machine
    /// or container has
    #[arg(long, value_name = "SIZE", default_value = "50%", value_parser = parse_budget)]
    #[arg(allow_hyphen_values = true)]
    memory: u64,
    /// Write rows here too, so that they need not fit in memory and outlive the server
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// The most that is kept in the spill directory [default: 80% of its free space]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "spill_dir")]
    #[arg(allow_hyphen_values = true)]
    disk: Option<u64>,
    /// Threads that copy rows and wait for the disk [default: one for each CPU, from 2 to 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(allow_negative_numbers = true)]
    workers: Option<u16>,
    /// Serve Prometheus metrics over plain HTTP; a port alone means loopback
    #[arg(long, value_name = "[HOST:]PORT", value_parser = parse_metrics)]
    metrics: Option<SocketAddr>,
    /// Admit the members of this unix group at the local socket, to read all caches and write their own
    #[arg(long, value_name = "NAME or ID", value_parser = parse_group)]
    group: Option<u32>,
    /// Stop after this long without a client, unless it holds the only copy of some rows
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    idle_timeout: Option<Duration>,
    /// The least important messages that are logged: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// How the log is written
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
    #[command(flatten)]
    secret: SecretFlags,
}

impl Serve {
    /// Runs `on_ready` once nothing can keep the server from serving.
    pub(super) fn run(self, on_ready: impl FnOnce() -> Result<()>) -> Result<()> {
        let secret = self.secret()?;
        let transports = self.secret.transports(Some(secret.clone()))?.restore_socket_files();
        let transports = self.group.into_iter().fold(transports, Transports::share_with_group);
        self.prepare_process()?;
        let mut transport = transports.create()?;
        let bound = self.listen(&mut *transport)?;
        let builder = Server::builder(transport).identity_from(local_directory()?);
        let mut server = self.configure(builder.share_secret(secret)).build()?;
        let handle = server.stop_handle();
        signals::on_stop(move |_| handle.stop())?;
        let metrics = self.metrics.map(|address| {
            server.serve_metrics(address).with_context(|| format!("cannot listen on {address}"))
        });
        let metrics = metrics.transpose().help("give --metrics another address")?;

        bound.iter().for_each(|address| output::note(format_args!("listening on {address}")));
        metrics
            .inspect(|address| output::note(format_args!("metrics at http://{address}/metrics")));
        if self.memory > memory_limit() {
            let limit = text::size(memory_limit());
            output::note(format_args!("warning: --memory is more than the {limit} available"));
        }
        output::note(format_args!("ready, with {}", describe_budgets(&server.info())));
        on_ready()?;
        Ok(server.run()?)
    }

    /// Without one it makes its own, for when a local client has it listen on a network.
    fn secret(&self) -> Result<Secret> {
        let secret = self.secret.read()?;
        if secret.is_none()
            && let Some(address) = self.listen.iter().find(|address| address.path().is_none())
        {
            return Err(with_help(
                format!("cannot listen on {address} without a shared secret"),
                "make one with `ferrow secret`, and put it in a file for --secret-file, or in FERROW_SECRET",
            ));
        }
        Ok(secret.map_or_else(Secret::random, Ok)?)
    }

    fn prepare_process(&self) -> Result<()> {
        let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
        let log = log.with_max_level(self.log_level).log_internal_errors(false);
        _ = match self.log_format {
            LogFormat::Text => log.try_init(),
            LogFormat::Json => log.json().flatten_event(true).try_init(),
        };
        // Each cache and each client takes descriptors, and the soft limit is often only 1,024.
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        // A limit on the size of files is then a full disk, and not the end of the process.
        signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
        Ok(())
    }

    fn listen(&self, transport: &mut dyn Transport) -> Result<Vec<Address>> {
        let (directory, local) = (local_directory()?, local_address()?);
        let mut bound =
            vec![transport.listen(&local).help("use that server, or another FERROW_DIR")?];
        for address in self.listen.iter().filter(|&address| *address != local) {
            bound.push(transport.listen(address).help("give --listen another address")?);
        }
        let mode = fs::metadata(&directory)?.mode();
        if self.group.is_some() && mode & 0o001 == 0 {
            chown(&directory, None, self.group)
                .and_then(|()| {
                    fs::set_permissions(&directory, Permissions::from_mode(mode | 0o010))
                })
                .with_context(|| format!("cannot let the group into {directory:?}"))?;
        }
        Ok(bound)
    }

    fn configure(&self, builder: ServerBuilder) -> ServerBuilder {
        let builder = self.spill_dir.iter().fold(builder, ServerBuilder::spill_directory);
        let builder = self.disk.into_iter().fold(builder, ServerBuilder::disk_budget);
        let builder =
            self.workers.map(usize::from).into_iter().fold(builder, ServerBuilder::workers);
        self.idle_timeout
            .into_iter()
            .fold(builder, ServerBuilder::idle_timeout)
            .memory_budget(self.memory)
    }
}

/// As in "a memory budget of 8 GiB and a disk budget of 1 TiB in "/spill"".
pub(super) fn describe_budgets(server: &ServerInfo) -> String {
    let disk = server.disk.as_ref().map(|disk| {
        format!(" and a disk budget of {} in {:?}", text::size(disk.budget_bytes), disk.directory)
    });
    let memory = text::size(server.memory_budget_bytes);
    format!("a memory budget of {memory}{}", disk.unwrap_or_default())
}

pub(super) fn parse_budget(text: &str) -> Result<u64, String> {
    size::parse_or_share(text, memory_limit()).and_then(check_minimum)
}

pub(super) fn parse_size(text: &str) -> Result<u64, String> {
    size::parse(text).and_then(check_minimum)
}

fn check_minimum(bytes: u64) -> Result<u64, String> {
    if bytes < SMALLEST_BUDGET {
        return Err(format!("that is {bytes} bytes, and the least is 64KiB; is a unit missing?"));
    }
    Ok(bytes)
}

fn parse_metrics(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().trim_end_matches("/metrics").trim_end_matches('/');
    let text = text.trim_start_matches("http://").trim_start_matches("tcp://");
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let found = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or("write a port such as 9100, or a host of this machine and a port".into())
}

fn parse_group(text: &str) -> Result<u32, String> {
    let named = Group::from_name(text.trim()).ok().flatten().map(|group| group.gid.as_raw());
    named.or(text.trim().parse().ok()).ok_or("there is no such group; `id` shows yours".into())
}
