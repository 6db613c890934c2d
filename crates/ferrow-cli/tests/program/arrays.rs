//! Loading `.npy` and IDX files.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::samples::{gzip, idx, noise, npy};
use crate::sandbox::{Run, Sandbox};

/// Has the real NumPy run `script` in the sandbox, as `np`.
pub(crate) fn numpy(sandbox: &Sandbox, script: &str) {
    let has_numpy = |python: &&str| {
        Command::new(python)
            .args(["-c", "import numpy"])
            .output()
            .is_ok_and(|it| it.status.success())
    };
    let python = ["python3", "/usr/bin/python3"].into_iter().find(has_numpy);
    let mut python =
        Command::new(python.expect("this test needs NumPy; ci/install.sh installs it"));
    python.args(["-c", &format!("import numpy as np\n{script}")]);
    python.current_dir(sandbox.path("")).succeeds();
}

#[test]
fn what_numpy_saves_comes_back_in_c_order() {
    let (sandbox, _server) = Sandbox::serving();
    let script = "
import gzip, os
cube = np.arange(60).reshape(3, 4, 5)
types = ['?', 'i1', '>u2', 'f2', '>f4', 'f8', 'g', '>c16', 'S3', 'U2', 'M8[ns]', 'm8[D]',
         [('it\\'s', 'u1'), (('title', 'b'), [('c', '>f4', (2, 3))])], [('имя', 'i2')],
         [('é', 'u1')], [(f'field {n}', 'u1') for n in range(2000)]]
arrays = [cube.astype(it) for it in types]
arrays += [np.zeros(3, np.dtype('u1,f8', align=True)), np.array(7.5), np.arange(9)]
arrays += [np.zeros(shape) for shape in [(0, 3), (3, 0), (2, 1, 0, 2)]]
arrays += [np.asfortranarray(it) for it in arrays[2:5] + [arrays[9], cube[:, :1], cube[:1]]]
arrays += [np.arange(1600 * 1700, dtype='i4').reshape(1600, 1700).T]
os.mkdir('saved')
for at, array in enumerate(arrays):
    version = 3 if 'имя' in str(array.dtype) else at % 3 + 1
    with gzip.open(f'saved/{at}', 'wb', 1) if at % 2 else open(f'saved/{at}', 'wb') as file:
        np.lib.format.write_array(file, array, (version, 0))
    open(f'{at}.expected', 'wb').write(array.tobytes('C'))
";
    numpy(&sandbox, script);
    for name in (0..fs::read_dir(sandbox.path("saved")).unwrap().count()).map(|at| at.to_string()) {
        sandbox.cache(&["load", &name, &format!("saved/{name}")]).succeeds();
        let expected = fs::read(sandbox.path(format!("{name}.expected"))).unwrap();
        assert!(sandbox.cache(&["cat", &name]).succeeds() == expected, "array {name}");
    }
    let stat = sandbox.cache(&["stat", "4", "--json"]).json();
    assert_eq!(stat["rows"], 3);
    assert_eq!(stat["columns"], json!([{ "name": "data", "type": ">f4", "shape": [4, 5] }]));
}

#[test]
fn what_is_not_one_array_of_bytes_is_refused_by_name() {
    let (sandbox, _server) = Sandbox::serving();
    let script = "
np.save('objects', np.array([{}, 1]))
np.save('field', np.zeros(2, [('a', 'O')]))
with open('two.npy', 'wb') as file: np.save(file, [1]); np.save(file, [2])
np.savetxt('text.npy', [1])
open('nothing', 'w')
";
    numpy(&sandbox, script);
    for (file, cause) in [
        ("objects.npy", "Python objects"),
        ("field.npy", "Python objects"),
        ("two.npy", "several arrays"),
        ("text.npy", "not a .npy, .npz, IDX or tar file"),
        ("nothing", "empty"),
        ("absent", "No such file"),
    ] {
        sandbox.cache(&["load", "rows", file]).fails(&[file, cause]);
    }
}

#[test]
fn every_idx_type_keeps_its_byte_order() {
    let (sandbox, _server) = Sandbox::serving();
    let types = [(8, "uint8", 1), (9, "int8", 1), (11, ">i2", 2), (12, ">i4", 4), (13, ">f4", 4)];
    for (code, name, size) in types.into_iter().chain([(14, ">f8", 8)]) {
        let data = noise(10 * size);
        let mut labels = idx(&[10], &data);
        labels[2] = code;
        sandbox.write("labels", labels);
        let loaded = sandbox.cache(&["load", name, "labels", "--json"]).json();
        assert_eq!(loaded["columns"], json!([{ "name": "data", "type": name, "shape": [] }]));
        assert_eq!(sandbox.cache(&["cat", name, "3"]).succeeds(), data[3 * size..4 * size]);
    }
}

#[test]
fn gzip_members_and_padding_load_from_a_pipe() {
    let (sandbox, _server) = Sandbox::serving();
    let data = noise(200_000);
    let file = idx(&[200, 1000], &data);
    let members = [gzip(&file[..2]), gzip(b""), gzip(&file[2..]), vec![0; 20_000]].concat();
    let mut load = sandbox.cache(&["load", "rows", "-"]).stdin(Stdio::piped()).start();
    load.child.stdin.take().unwrap().write_all(&members).unwrap();
    load.says("200 rows");
    assert!(sandbox.cache(&["cat", "rows"]).succeeds() == data);
}

#[test]
fn a_file_cut_short_anywhere_leaves_no_cache() {
    let (sandbox, _server) = Sandbox::serving();
    let data = noise(6);
    let (idx, fortran) = (idx(&[2, 3], &data), npy("(2, 3)", "True", &data));
    let packed = gzip(&idx);
    for whole in [&idx, &fortran, &packed] {
        for length in 1..whole.len() {
            sandbox.write("cut", &whole[..length]);
            sandbox.cache(&["load", "rows", "cut"]).fails(&["\"cut\"", "truncated"]);
        }
    }
    assert!(sandbox.caches().is_empty());
}

#[test]
fn a_damaged_file_leaves_no_cache_and_harms_no_other() {
    let (sandbox, _server) = Sandbox::serving();
    let data = noise(3_000_000);
    let good = idx(&[3000, 1000], &data);
    sandbox.write("good", &good);
    sandbox.cache(&["load", "good", "good"]).succeeds();

    let packed = gzip(&good);
    let mut bad_sum = packed.clone();
    bad_sum[packed.len() - 6] ^= 1;
    for (file, cause) in [
        (bad_sum, "checksum"),
        (packed[..packed.len() - 1000].to_vec(), "truncated"),
        ([&packed[..], b"tail"].concat(), "other bytes follow"),
        (gzip(&idx(&[2999, 1000], &data)), "more follows"),
        (idx(&[u32::MAX, 1000], &data), "claims 4,294,967,295,000 bytes"),
        (gzip(&idx(&[u32::MAX, 1000], &data)), "holds 3,000,000"),
        (gzip(&npy("(1000000, 1000000)", "True", &data)), "holds 3,000,000"),
        (idx(&[u32::MAX; 3], b""), "more than any file holds"),
        (npy("(-1,)", "False", b""), "malformed"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "the limit is"),
        (b"\x93NUMPY\x04\x00".to_vec(), "version 4.0"),
    ] {
        sandbox.write("bad", file);
        sandbox.cache(&["load", "rows", "bad"]).fails(&["\"bad\"", cause]);
        assert_eq!(sandbox.caches(), ["good"]);
    }
    assert!(sandbox.cache(&["cat", "good"]).succeeds() == data);
}

#[test]
fn loading_does_not_hold_the_input_in_memory() {
    let (sandbox, _server) = Sandbox::serving();
    let mut load = sandbox.cache(&["load", "rows", "-"]).stdin(Stdio::piped()).start();
    let mut input = load.child.stdin.take().unwrap();
    let mebibyte = noise(1 << 20);
    input.write_all(&idx(&[256, 1 << 20], b"")).unwrap();
    (0..256).for_each(|_| input.write_all(&mebibyte).unwrap());
    let held = ferrow_os::proportional_memory(load.child.id()).unwrap();
    assert!(held < 64 << 20, "it holds {held} bytes");
    drop(input);
    load.says("256 rows");
}
