//! `ferrow.Loader` against FFCV, SPDL, DALI and PyTorch's `DataLoader`, and on a GPU.

use std::ffi::OsString;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::Result;
use serde::Serialize;

use super::dataloader::jpeg_folders;
use super::{Kept, SECONDS, installed, interpreter, require, script_in};
use crate::{Child, Effort, Metric, Missing, Sample, Target, Work};

const FERROW: &str = "Ferrow";
const GET_BATCH: &str = "get_batch";
const DATA_LOADER: &str = "DataLoader";
const PEERS: [&str; 3] = ["FFCV", "SPDL", "DALI"];
const FFCV: &str = PEERS[0];

#[derive(Clone, Copy, Serialize)]
struct Settings {
    work: &'static str,
    rows: usize,
    /// How long a turn lasts at least. It is of whole epochs.
    seconds: f64,
}

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let of =
        |work| Settings { work, rows: effort.pick(1024, 4096), seconds: effort.pick(0.2, 1.0) };
    let times = |bound, peer| Target::at_least(Metric::ROWS, FERROW, bound).times(peer);
    let host = |name: &str, settings, others: &[&'static str]| {
        contest(format!("Loader, {name}"), "loader.py", settings, others)
    };
    let gpu = |name: &str, work, other| {
        contest(format!("Loader on a GPU, {name}"), "loader_gpu.py", of(work), &[other])
    };
    let small = Settings { rows: 60_000, ..of("small") };
    vec![
        host("no transform, 147 KiB rows", of("plain"), &[GET_BATCH, FFCV])
            .target(times(0.9, GET_BATCH))
            .target(times(1.5, FFCV)),
        host("no transform, 784 B rows", small, &[GET_BATCH, "Ferrow, with labels"])
            .target(times(0.9, GET_BATCH)),
        host("crop of 224 from 256, and flip", of("crop"), &[GET_BATCH, FFCV])
            .note("get_batch copies the whole rows.")
            .target(times(0.7, GET_BATCH))
            .target(times(4.0, FFCV)),
        host("crop, flip and floats", of("floats"), &[DATA_LOADER]).target(times(8.0, DATA_LOADER)),
        host(
            "JPEG bytes, random resized crop and flip",
            of("jpeg"),
            &[&PEERS[..], &[DATA_LOADER]].concat(),
        )
        .note("The peers give interleaved channels, as suits them, and FFCV a less exact DCT.")
        .target(Target::at_least(Metric::ROWS, FERROW, 1.1).times_best(PEERS))
        .target(times(3.0, DATA_LOADER)),
        host("the first epoch, against no cache", of("first"), &[DATA_LOADER])
            .note("The fingerprint and the probes are timed too.")
            .target(Target::at_most(SECONDS, FERROW, 1.1).times(DATA_LOADER)),
        gpu("crop, flip and floats", "copy", "one pinned batch")
            .target(times(0.8, "one pinned batch")),
        gpu("ResNet-18", "resnet18", "a batch that stays")
            .target(times(0.95, "a batch that stays")),
        gpu("ResNet-50", "resnet50", "a batch that stays")
            .target(times(0.95, "a batch that stays")),
        gpu("12 threads read the cache", "threads", "private arrays")
            .target(times(0.9, "private arrays")),
    ]
}

fn contest(
    name: String,
    script: &'static str,
    settings: Settings,
    others: &[&'static str],
) -> Work {
    let work = Work::new(name).note(format!("{} rows, 256 a batch, shuffled.", settings.rows));
    [FERROW].iter().chain(others).fold(work, |work, &contender| {
        let mut kept = Kept::default();
        let metric = if settings.work == "first" { SECONDS } else { Metric::ROWS };
        work.contender(contender, move || {
            let measured = kept.ask("measure", || start(script, contender, settings))?;
            Ok(Sample::new().with(metric.clone(), measured))
        })
    })
}

fn start(script: &str, contender: &str, settings: Settings) -> Result<Child> {
    let folders = jpeg_folders()?;
    let (python, script) = match contender {
        "FFCV" => (peer("ffcv")?, "loader_peers.py"),
        "SPDL" => (peer("spdl")?, "loader_peers.py"),
        "DALI" => (peer("nvidia.dali")?, "loader_peers.py"),
        _ if script == "loader_gpu.py" => (with_gpu()?, script),
        _ => (interpreter()?, script),
    };
    script_in(python, script, &(contender, folders, settings))
}

fn peer(module: &str) -> Result<&'static OsString> {
    static FOUND: OnceLock<Result<OsString, String>> = OnceLock::new();
    let python = installed(&FOUND, "FERROW_PEERS_PYTHON", "loader-peers.sh", &[])?;
    require(python, module, "ci/loader-peers.sh").map(|()| python)
}

fn with_gpu() -> Result<&'static OsString> {
    const INSTALL: &str = "export FERROW_PYTHON=... # a Python with Ferrow and PyTorch for CUDA";
    static HAS_GPU: OnceLock<bool> = OnceLock::new();
    let python = interpreter()?;
    let probe = "import sys, torch; sys.exit(not torch.cuda.is_available())";
    let ask = || Command::new(python).args(["-c", probe]).status().is_ok_and(|it| it.success());
    match HAS_GPU.get_or_init(ask) {
        true => Ok(python),
        false => {
            Err(Missing { what: "a GPU that PyTorch can use".into(), install: INSTALL.into() })?
        }
    }
}
