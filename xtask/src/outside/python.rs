//! The Python package, from each form in which it is handed out.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::Place;

const ROUND_TRIP: &str = r#"
import importlib.metadata, ferrow

cache = ferrow.Cache("rows")
cache.put(7, {"label": 3})
assert cache.get(7)["label"] == 3
files = {file.name for file in importlib.metadata.files("ferrow")}
assert {"LICENSE", "py.typed", "_native.pyi"} <= files, files
"#;

pub(super) fn check(place: &Place) -> Result<()> {
    let (shell, clone) = (place.enter("python")?, &place.clone);
    shell.set_var("MATURIN_PEP517_ARGS", "--profile dev");
    shell.set_var("PYTHONPATH", "");
    cmd!(shell, "python3 -m venv environment").run()?;
    let [python, pip, ferrow] =
        ["python", "pip", "ferrow"].map(|it| shell.current_dir().join("environment/bin").join(it));

    cmd!(shell, "{pip} install --quiet build").run()?;
    cmd!(shell, "{python} -m build --sdist --outdir archive {clone}").ignore_stdout().run()?;
    cmd!(shell, "{pip} wheel --quiet --no-deps --wheel-dir wheel {clone}").run()?;

    let git = PathBuf::from(format!("git+{}", place.url));
    for source in [only_file(&shell, "wheel")?, only_file(&shell, "archive")?, git] {
        cmd!(shell, "{pip} install --quiet --no-cache-dir --no-compile {source}").run()?;
        cmd!(shell, "{ferrow} demo").run()?;
        let used = cmd!(shell, "{python} -c {ROUND_TRIP}").quiet().run();
        used.and(cmd!(shell, "{ferrow} cache stop").run())?;
        cmd!(shell, "{pip} uninstall --quiet --yes ferrow").run()?;
    }
    Ok(())
}

fn only_file(shell: &Shell, folder: &str) -> Result<PathBuf> {
    shell.read_dir(folder)?.pop().with_context(|| format!("no {folder} was made"))
}
