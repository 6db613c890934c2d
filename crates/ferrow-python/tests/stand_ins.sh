# What the manual's shell examples run after, in namespaces of their own. `ferrow` and the MPI
# launchers are real. Each function stands for a command that would build for minutes, or needs what
# CI lacks, and does the most that it can.
#
# REPOSITORY is the checkout, BUILT holds the programs of its debug build, and FACADE is that build's
# library of the crate `ferrow`.
set -euo pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR
PATH=$PATH:/usr/sbin:/sbin

# Every node is this one.
ip link set lo up
echo "127.0.0.1 localhost $HOSTNAME node-1 node-2 node-3" >hosts
mount --bind hosts /etc/hosts
unset http_proxy all_proxy ALL_PROXY
mpiexec() { mpiexec.hydra -launcher fork "$@" </dev/null; }
mpirun() { mpirun.openmpi --allow-run-as-root --oversubscribe "$@" </dev/null; }
scp() { test -f "$1"; }

# This is root already, in its namespaces.
sudo() { "$@"; }

# The real program reads these flags, and then stops at --help.
parse() { (cd "$REPOSITORY" && command "$@" --help >/dev/null); }

# The value of the flag $1 among the other arguments.
value_of() {
    local flag=$1
    while shift && (($# > 1)); do [[ $1 != "$flag" ]] || echo "$2"; done
}

cargo() {
    local package example
    package=$(value_of -p "$@")
    example=$(value_of --example "$@")
    case $* in
    "new "*) command cargo "$@" --vcs none ;;
    "add ferrow --git URL") parse cargo "$@" ;;
    build)
        mkdir -p target/debug
        rustc --edition 2024 --deny warnings --extern "ferrow=$FACADE" -L "$BUILT/deps" \
            src/main.rs -o "target/debug/${PWD##*/}"
        ;;
    "xtask scenarios "*) "$BUILT/ferrow-trials" "${@:2}" ;;
    "xtask verbs") bash -n "$REPOSITORY/ci/verbs.sh" ;;
    "xtask wheels") parse "$BUILT/xtask" wheels ;;
    "xtask bench"*) parse "$BUILT/ferrow-bench" "${@:3}" ;;
    "build --release "*)
        parse cargo "$@"
        test -f "$REPOSITORY/crates/${package:-ferrow-cli}/examples/$example.rs"
        mkdir -p target/release/examples
        ln -s "$BUILT/examples/$example" target/release/examples
        ;;
    "install "*)
        parse cargo "$@"
        test -f "$REPOSITORY/$(value_of --path "$@")/src/main.rs"
        ;;
    "test -p "* | "bench -p "*)
        parse cargo "$@"
        grep -qx "name = \"$package\"" "$REPOSITORY/Cargo.lock"
        ;;
    *) echo "there is no stand-in for: cargo $*" >&2 && false ;;
    esac
}

# ci/cluster.sh runs the real Slurm. Open MPI's launcher speaks the same PMIx.
srun() { [[ $1 == --mpi=pmix ]] && mpirun -n "$(value_of -n "$@")" "${@: -1}"; }
sbatch() (cd "$REPOSITORY/crates/ferrow-python/examples" && bash -n "$1" && python "${@:2}" --help >/dev/null)

# ci/python.sh has installed the package, and test_torchrun.py runs a job of two nodes.
git() { [[ "$1 $2" == "clone URL" ]] && ln -s "$REPOSITORY" "$3"; }
python3() { [[ "$1 $2" == "-m venv" ]] && mkdir -p "$3/bin" && touch "$3/bin/activate"; }
pip() { parse python -m pip "$@"; }
torchrun() { python -c 'import torch.distributed.run as run; run.parse_args(None)' "$@"; }

# This one would install and build first.
ci/demo.sh() { test -x "$REPOSITORY/ci/demo.sh" && bash -n "$_" && ferrow demo "$@"; }

crates/ferrow-c/install.sh() { "$REPOSITORY/crates/ferrow-c/install.sh" "$@" --debug; }

# These run this very test, or take minutes.
for script in test python-checks cluster release; do
    eval "ci/$script.sh() { test -x \"\$REPOSITORY/ci/$script.sh\"; bash -n \"\$_\"; }"
done
