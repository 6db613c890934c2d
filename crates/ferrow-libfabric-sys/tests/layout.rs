//! The bindings against the C headers on this machine.
//!
//! The bindings assert each size, alignment and offset as Rust lays it out. This has the C
//! compiler check the same numbers, and every constant.

use std::process::{Command, Output};
use std::{env, fs};

const BINDINGS: &str = include_str!("../src/bindings.rs");

/// What the bindings claim, as C expressions. Structures in `newer` headers may have grown.
fn claims(newer: bool) -> Vec<String> {
    let flat = BINDINGS.split_whitespace().collect::<Vec<_>>().join(" ");
    let layouts = flat.split("[\"").skip(1).filter_map(|assertion| {
        let (subject, rest) = assertion.split_once("\"]")?;
        // An anonymous union has no name in C.
        let subject = Some(subject).filter(|subject| !subject.contains("__bindgen"))?;
        let number = rest.split_once("- ")?.1.split_once("usize")?.0;
        let (measure, name) = subject.split_once(" of ")?;
        Some(match name.strip_prefix("field: ").and_then(|field| field.split_once("::")) {
            Some((parent, field)) => {
                format!("offsetof(struct {parent}, {}) == {number}", field.trim_end_matches('_'))
            }
            None if measure == "Alignment" => format!("_Alignof(struct {name}) == {number}"),
            None => format!("sizeof(struct {name}) {} {number}", if newer { ">=" } else { "==" }),
        })
    });
    let constants = flat.split("pub const FI_").skip(1).filter_map(|constant| {
        let (name, value) = (constant.split_once(':')?.0, constant.split_once("= ")?.1);
        let claim = format!("FI_{name} == {}ULL", value.split_once(';')?.0);
        // Enumerations come whole, with members that later versions dropped and nothing here uses.
        (!newer || constant.contains(": u")).then_some(claim)
    });
    layouts.chain(constants).collect()
}

fn compile(claims: &[String], include: Option<&str>) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("layout.c");
    let checks: String =
        claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")).collect();
    fs::write(&source, format!("{}{checks}", include_str!("../libfabric.h"))).unwrap();
    let include = include.map(|folder| format!("-I{folder}"));
    Command::new("cc").arg("-fsyntax-only").args(include).arg(source).output().expect("running cc")
}

#[test]
fn every_layout_and_constant_is_that_of_the_headers() {
    // The system's headers are taken to be those that the bindings came from, unless told.
    let include = env::var("FERROW_LIBFABRIC_HEADERS").ok();
    let claims = claims(include.is_some());
    assert!(claims.len() > 300, "only {} claims were found", claims.len());
    let output = compile(&claims, include.as_deref());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_wrong_offset_is_noticed() {
    let output = compile(&["offsetof(struct fi_info, caps) == 0".into()], None);
    assert!(String::from_utf8_lossy(&output.stderr).contains("static assertion failed"));
}
