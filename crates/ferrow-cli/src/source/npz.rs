//! NumPy's zip archive of `.npy` files. Its arrays are read side by side, as the columns of rows.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use zip::ZipArchive;

use super::array::Array;
use super::{DATA, npy};
use crate::failure::{Help, with_help};

/// Each takes a descriptor and about 100 KiB.
const MAX_ARRAYS: usize = 256;
/// The most arrays that a message names.
const MAX_LISTED: usize = 20;
const CHOOSE: &str = "choose arrays of one length: `ferrow cache load --array NAME --array NAME`";

/// One array's name, and its own position in the archive.
pub(super) struct Member(String, ZipArchive<BufReader<File>>);

/// Opens the archive once for each of the `chosen` arrays, or for each array if there are none.
pub(super) fn members(path: &Path, chosen: &[String]) -> Result<Vec<Member>> {
    let open = || Ok::<_, anyhow::Error>(BufReader::new(File::open(path)?));
    let archive = ZipArchive::new(open()?).context("it is truncated or damaged")?;
    let files = archive.file_names().collect::<Result<Vec<_>, _>>()?;
    let all =
        Vec::from_iter(files.iter().filter_map(|it| it.strip_suffix(".npy").map(String::from)));
    if all.is_empty() || chosen.is_empty() && all.len() < files.len() {
        let problem = "it is a zip archive, and not of .npy files alone";
        return Err(with_help(
            problem,
            "unpack it and load the folder, or name its arrays with --array",
        ));
    }
    let names = list(all.iter().map(|name| format!("{name:?}")));
    if let Some(absent) = chosen.iter().find(|name| !all.contains(name)) {
        return Err(with_help(format!("it has no array {absent:?}, only {names}"), CHOOSE));
    }
    let chosen = if chosen.is_empty() { &all } else { chosen };
    if chosen.len() > MAX_ARRAYS {
        return Err(with_help(
            format!("at most {MAX_ARRAYS} arrays can be columns: {names}"),
            CHOOSE,
        ));
    }
    chosen.iter().map(|name| Ok(Member(name.clone(), ZipArchive::new(open()?)?))).collect()
}

/// The members' arrays, if they have one length. A single one is called `data`, as a `.npy` is.
pub(super) fn arrays(members: &mut [Member]) -> Result<Vec<Array<'_>>> {
    let (is_single, mut arrays) = (members.len() == 1, Vec::new());
    for Member(name, archive) in members {
        let array = open(archive, name, if is_single { DATA } else { name });
        let array = array.with_context(|| format!("its array {name:?}"));
        arrays.push(if is_single {
            array?
        } else {
            array.help("leave it out: name the others with --array")?
        });
    }
    if arrays.iter().any(|it| it.header.shape.first() != arrays[0].header.shape.first()) {
        let shapes = list(arrays.iter().map(|it| format!("{:?} {:?}", it.name, it.header.shape)));
        return Err(with_help(format!("its arrays differ in length: {shapes}"), CHOOSE));
    }
    Ok(arrays)
}

fn open<'a>(
    archive: &'a mut ZipArchive<BufReader<File>>,
    name: &str,
    column: &str,
) -> Result<Array<'a>> {
    let file = archive.by_name(&format!("{name}.npy"))?;
    let mut input = BufReader::with_capacity(32 << 10, file);
    let mut magic = [0; npy::MAGIC.len()];
    input.read_exact(&mut magic)?;
    ensure!(magic == npy::MAGIC, "it is not a .npy file");
    Array::new(column, npy::read_header(&mut magic.chain(&mut input))?, input, None)
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(MAX_LISTED + 1).map(|it| format!("and {} more", it + 1));
    Vec::from_iter(items.take(MAX_LISTED).chain(more)).join(", ")
}
