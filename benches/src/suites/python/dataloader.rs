//! `ferrow.cached` under a `DataLoader`, on real JPEG files and on Fashion-MNIST.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use super::{Kept, SECONDS, script};
use crate::suites::cache::LARGE_ROW;
use crate::{Child, Effort, Metric, Missing, Sample, Target, Work};

const FERROW: &str = "Ferrow";
const LIST: &str = "a list of tensors";
const UNCACHED: &str = "no cache";
/// Where Debian's packages put about 950 of them.
const JPEG_FOLDERS: [&str; 2] = ["/usr/share/doc/opencv-doc", "/usr/share/gimp"];
const FASHION_FOLDER: &str = "/usr/share/datasets/fashion-mnist";

#[derive(Clone, Copy, Serialize)]
enum Data {
    Photos,
    Fashion,
}

#[derive(Clone, Copy, Serialize)]
struct Settings {
    data: Data,
    cached: bool,
    rows: usize,
    batch: usize,
    workers: usize,
    /// How long a warm turn lasts at least.
    seconds: f64,
}

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let (rows, seconds) = (effort.pick(512, 2048), effort.pick(0.2, 0.5));
    let with =
        |workers| Settings { data: Data::Photos, cached: true, rows, batch: 256, workers, seconds };
    // An epoch of over 20 s, as users have them.
    let long = |workers: usize| Settings {
        rows: effort.pick(512, 4096 * workers.max(1)),
        ..with(workers)
    };
    let cheap = |workers| Settings { data: Data::Fashion, rows: 60_000, ..with(workers) };
    // A small batch, since what workers have in flight is no part of the cache.
    let shared = Settings { batch: 16, rows: 2 * rows, ..with(2) };
    vec![
        warm(with(0)),
        warm(with(2)),
        first("JPEGs", long(0), 1.1),
        first("JPEGs", long(2), 1.1),
        first("Fashion-MNIST", cheap(0), 1.3),
        first("Fashion-MNIST", cheap(2), 1.3),
        four_jobs(shared),
    ]
}

fn warm(ours: Settings) -> Work {
    Work::new(format!("A warm DataLoader epoch, {} workers", ours.workers))
        .note(describe(ours))
        .contender(FERROW, turns("warm", ours, Metric::ROWS))
        .contender(LIST, turns("warm", Settings { cached: false, ..ours }, Metric::ROWS))
        .target(Target::at_least(Metric::ROWS, FERROW, 0.8).times(LIST))
}

fn first(data: &str, ours: Settings, bound: f64) -> Work {
    Work::new(format!("The first DataLoader epoch on {data}, {} workers", ours.workers))
        .note(describe(ours))
        .note("The fingerprint and the probes are timed too. The files are in the page cache.")
        .contender(FERROW, turns("first", ours, SECONDS))
        .contender(UNCACHED, turns("first", Settings { cached: false, ..ours }, SECONDS))
        .target(Target::at_most(SECONDS, FERROW, bound).times(UNCACHED))
}

fn four_jobs(settings: Settings) -> Work {
    const COPIES: Metric = Metric::new("copies of the rows");
    let held = move |rows| -> Result<f64> {
        let mut child = start("jobs", Settings { rows, ..settings })?;
        let processes = child.hear::<Vec<u32>>()?.into_iter();
        let bytes: Result<u64, _> = processes.map(ferrow_os::proportional_memory).sum();
        child.finish().and(Ok(bytes? as f64))
    };
    let measure = move || {
        let fewer = settings.rows / 4;
        let (whole, base) = (held(fewer + settings.rows)?, held(fewer)?);
        let copies = (whole - base) / (settings.rows * LARGE_ROW) as f64;
        Ok(Sample::new().with(Metric::MEMORY, whole).with(COPIES, copies))
    };
    Work::new("Summed PSS of the server and four jobs with two workers each")
        .note(describe(settings))
        .note("Copies are what those rows add to a quarter as many, which leaves out PyTorch.")
        .contender(FERROW, measure)
        .target(Target::at_most(COPIES, FERROW, 1.1))
        .at_most_rounds(1)
}

fn describe(Settings { data, rows, batch, .. }: Settings) -> String {
    let what = match data {
        Data::Photos => "JPEGs decoded to 3×224×224 bytes",
        Data::Fashion => "rows of torchvision's FashionMNIST with ToTensor",
    };
    format!("{rows} {what}, {batch} a batch, shuffled.")
}

fn turns(work: &str, settings: Settings, metric: Metric) -> impl FnMut() -> Result<Sample> {
    let mut kept = Kept::default();
    move || Ok(Sample::new().with(metric.clone(), kept.ask("measure", || start(work, settings))?))
}

fn start(work: &str, settings: Settings) -> Result<Child> {
    let folders = match settings.data {
        Data::Photos => jpeg_folders()?,
        Data::Fashion if Path::new(FASHION_FOLDER).is_dir() => vec![FASHION_FOLDER.into()],
        Data::Fashion => Err(Missing {
            what: "Fashion-MNIST".into(),
            install: "apt-get install dataset-fashion-mnist".into(),
        })?,
    };
    script("dataloader.py", &(work, folders, settings))
}

/// `FERROW_JPEGS`, or else Debian's.
pub(super) fn jpeg_folders() -> Result<Vec<PathBuf>, Missing> {
    let chosen = env::var_os("FERROW_JPEGS").map(|folder| vec![folder.into()]);
    let folders = chosen.unwrap_or_else(|| JPEG_FOLDERS.map(PathBuf::from).into());
    let missing = folders.iter().find(|folder| !folder.is_dir()).map(|folder| Missing {
        what: format!("{folder:?}, or another folder of JPEG files in FERROW_JPEGS,"),
        install: "apt-get install opencv-doc gimp-help-en".into(),
    });
    missing.map_or(Ok(folders), Err)
}
