//! Loading `.npz` and tar files.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::arrays::numpy;
use crate::samples::{gzip, noise};
use crate::sandbox::{Run, Sandbox};

fn tar(sandbox: &Sandbox, arguments: &[&str]) {
    Command::new("tar").args(arguments).current_dir(sandbox.path("")).succeeds();
}

/// The path and the data of each row.
fn files(sandbox: &Sandbox, name: &str) -> Vec<(String, Vec<u8>)> {
    let mut cache = sandbox.client().open(name).unwrap();
    let rows = (0..cache.info().rows).map(|id| cache.get(id).unwrap());
    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
    rows.map(|row| (text(row.column("path").unwrap()), row.column("data").unwrap().into()))
        .collect()
}

#[test]
fn arrays_of_one_length_become_the_columns_of_each_row() {
    let (sandbox, _server) = Sandbox::serving();
    let script = "
image = np.asfortranarray(np.random.default_rng(0).integers(0, 256, (3000, 7, 11), 'u1'))
arrays = {'image': image, 'none': np.zeros((3000, 0)), 'метка': np.arange(3000), 'on': image[:, 0, 0] > 9}
np.savez('stored', **arrays)
np.savez_compressed('compressed', **arrays)
np.savez('single', image)
open('rows', 'wb').write(b''.join(it[n].tobytes() for n in range(3000) for it in arrays.values()))
open('images', 'wb').write(image.tobytes())
";
    numpy(&sandbox, script);
    for file in ["stored.npz", "compressed.npz"] {
        let loaded = sandbox.cache(&["load", file, file, "--json"]).json();
        assert_eq!(loaded["columns"][2], json!({ "name": "метка", "type": "int64", "shape": [] }));
        assert!(
            sandbox.cache(&["cat", file]).succeeds() == fs::read(sandbox.path("rows")).unwrap()
        );
    }
    let mut load = sandbox.cache(&["load", "single", "-", "--json"]);
    let loaded = load.stdin(fs::File::open(sandbox.path("single.npz")).unwrap()).json();
    assert_eq!(loaded["columns"], json!([{ "name": "data", "type": "uint8", "shape": [7, 11] }]));
    assert!(
        sandbox.cache(&["cat", "single"]).succeeds() == fs::read(sandbox.path("images")).unwrap()
    );
}

#[test]
fn arrays_that_do_not_fit_together_are_named_and_can_be_chosen() {
    let (sandbox, _server) = Sandbox::serving();
    let script = "
import zipfile
np.savez('mnist', x_train=np.ones((3, 2), 'u1'), y_train=np.arange(3, dtype='u1'), x_test=[[1, 2]])
np.savez('mixed', x=[1], meta={'a': 1})
np.savez('many', *[[0]] * 300)
with zipfile.ZipFile('photos.zip', 'w') as it: it.writestr('a.jpg', 'a')
";
    numpy(&sandbox, script);
    let load = |arguments: &[&str]| sandbox.cache(&[&["load", "rows"], arguments].concat());
    load(&["mnist.npz"]).fails(&[r#""x_train" [3, 2], "y_train" [3], "x_test" [1, 2]"#, "--array"]);
    load(&["mnist.npz", "--array", "x"]).fails(&[r#"no array "x", only "x_train""#]);
    load(&["mixed.npz"]).fails(&[r#""meta""#, "Python objects", "--array"]);
    load(&["many.npz"]).fails(&["at most 256", "and 280 more"]);
    load(&["photos.zip"]).fails(&["zip archive", "unpack it"]);
    load(&["tmp", "--array", "x"]).fails(&["--array is for a .npz"]);
    load(&["mnist.npz", "--array", "y_train", "--array", "x_train"]).succeeds();
    assert_eq!(sandbox.cache(&["cat", "rows"]).succeeds(), [0, 1, 1, 1, 1, 1, 2, 1, 1]);
}

#[test]
fn a_tar_file_gives_the_rows_of_its_folder() {
    let (sandbox, _server) = Sandbox::serving();
    let long = format!("files/{0}/{0}.jpg", "длинное имя ".repeat(9));
    for (at, name) in ["files/._own", "files/a b", "files/c/d", &long].into_iter().enumerate() {
        sandbox.write(name, noise(at * 700));
    }
    sandbox.cache(&["load", "folder", "files"]).succeeds();
    for (file, format) in [("gnu.tar", "gnu"), ("pax.tar.gz", "pax")] {
        tar(&sandbox, &["--sort=name", "--format", format, "-caf", file, "-C", "files", "."]);
        sandbox.cache(&["load", file, file]).succeeds();
        assert_eq!(files(&sandbox, file), files(&sandbox, "folder"));
    }
}

#[test]
fn the_attribute_files_that_macos_adds_are_not_rows() {
    let (sandbox, _server) = Sandbox::serving();
    let script = "
import io, tarfile
with tarfile.open('mac.tgz', 'w:gz', pax_headers={'comment': 'global'}) as tar:
    for name, data in [('._a', b'\\0\\5\\26\\7' + bytes(159)), ('a/._b', b'\\0\\5\\26\\7'), ('a/b', b'b')]:
        entry = tarfile.TarInfo(name)
        entry.size, entry.pax_headers = len(data), {'SCHILY.xattr.com.apple.provenance': '\\1\\n\\0'}
        tar.addfile(entry, io.BytesIO(data))
";
    numpy(&sandbox, script);
    assert!(sandbox.cache(&["load", "rows", "mac.tgz"]).notes().contains("left out 2 macOS"));
    assert_eq!(files(&sandbox, "rows"), [("a/b".into(), b"b".into())]);
}

#[test]
fn an_archive_that_cannot_be_read_whole_leaves_no_cache() {
    let (sandbox, _server) = Sandbox::serving();
    let script = "
import os, tarfile
np.savez('good', a=np.arange(9000), b=np.arange(9000))
os.mkdir('hollow'); open('one', 'w').write('1'); os.link('one', 'two'); os.symlink('one', 'link')
open('holes', 'w').truncate(1 << 20)
with tarfile.open('name.tgz', 'w:gz') as tar: tar.addfile(tarfile.TarInfo('n' * (17 << 20)))
";
    numpy(&sandbox, script);
    let packed = |arguments: &[&str]| {
        tar(&sandbox, &[&["-cf", "made"], arguments].concat());
        fs::read(sandbox.path("made")).unwrap()
    };
    let (whole, npz) = (packed(&["one"]), fs::read(sandbox.path("good.npz")).unwrap());
    let flipped = |mut file: Vec<u8>, from_end: usize| {
        *file.iter_mut().nth_back(from_end).unwrap() ^= 1;
        file
    };
    for (file, cause) in [
        (whole[..512].to_vec(), "truncated"),
        (whole[..1024].to_vec(), "truncated"),
        (whole.repeat(2), "more follows"),
        (flipped(gzip(&whole), 6), "checksum"),
        (packed(&["hollow"]), "no files"),
        (packed(&["--listed-incremental=snapshot", "hollow"]), "no files"),
        (packed(&["--hard-dereference", "one", "./one"]), "twice"),
        (packed(&["--files-from", "/dev/null"]), "no files"),
        (packed(&["one", "two"]), "\"two\": it is a link"),
        (packed(&["link"]), "\"link\": it is a link"),
        (packed(&["--format=pax", "--sparse", "holes"]), "sparse"),
        (fs::read(sandbox.path("name.tgz")).unwrap(), "over 16 MiB"),
        (npz[..npz.len() - 30].to_vec(), "truncated"),
        (flipped(npz.clone(), 1000), "checksum"),
        (gzip(&npz), "give the .npz file itself"),
    ] {
        sandbox.write("bad", file);
        sandbox.cache(&["load", "rows", "bad"]).fails(&["\"bad\"", cause]);
        assert!(sandbox.caches().is_empty());
    }
}

#[test]
fn a_tar_file_streams_from_a_pipe_in_little_memory() {
    let (sandbox, _server) = Sandbox::serving();
    sandbox.write("one", noise(1 << 20));
    tar(&sandbox, &["--format=ustar", "-cf", "one.tar", "one"]);
    let entry = &fs::read(sandbox.path("one.tar")).unwrap()[..512 + (1 << 20)];
    let mut load = sandbox.cache(&["load", "rows", "-"]).stdin(Stdio::piped()).start();
    let mut input = load.child.stdin.take().unwrap();
    let mut header = tar::Header::from_byte_slice(&entry[..512]).clone();
    for name in 0..256 {
        header.set_path(name.to_string()).unwrap();
        header.set_cksum();
        input.write_all(&[header.as_bytes(), &entry[512..]].concat()).unwrap();
    }
    let held = ferrow_os::proportional_memory(load.child.id()).unwrap();
    assert!(held < 64 << 20, "it holds {held} bytes");
    input.write_all(&[0; 1024]).unwrap();
    drop(input);
    load.says("256 rows");
}
