#!/usr/bin/env bash
# Usage: ci/rdma-machine.sh PROGRAM [ARGUMENT...]
# Runs a program in an emulated machine whose one network card, at 10.77.0.1, is the kernel's software
# RoCE and leads nowhere else. It sees this machine's files, and may write only in /run and /dev/shm.
# The variables FERROW_*, FI_* and RUST_* go with it. For Debian on x86-64.
set -euo pipefail
here=$(dirname "$0")
images=${XDG_CACHE_HOME:-$HOME/.cache}/ferrow/rdma-machine
modules=(virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe rdma_ucm)
limit=15m

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$here/install.sh" --build busybox-static=/usr/share/doc/busybox-static cpio=cpio iproute2=rdma \
    ibverbs-providers=/etc/libibverbs.d/rxe.driver kmod=/sbin/depmod qemu-system-x86=qemu-system-x86_64

# Unpacks Debian's kernel, and keeps of its modules only those that the machine loads.
fetch_kernel() {
    local package release
    package=$(apt-cache show --no-all-versions linux-image-amd64 | sed -n 's/^Depends: \([^ ]*\).*/\1/p')
    (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
    dpkg-deb --extract "$work"/*.deb "$work/kernel"
    [[ -d $work/kernel/lib ]] || ln -s usr/lib "$work/kernel/lib"
    release=${package#linux-image-}
    /sbin/depmod --basedir "$work/kernel" "$release"
    mkdir -p "$images/modules"
    /sbin/modprobe --dirname "$work/kernel" --set-version "$release" --all --show-depends "${modules[@]}" |
        awk '/^insmod/ { print $2 }' | while read -r module; do
        cp "$module" "$images/modules/"
        echo "${module##*/}"
    done | awk '!seen[$0]++' >"$images/modules/in-order"
    mv "$work/kernel/boot/vmlinuz-$release" "$images/vmlinuz"
}
[[ -f $images/vmlinuz ]] || fetch_kernel

mkdir "$work/boot" "$work/outcome"
cp -r "$images/modules" /bin/busybox "$work/boot/"
cp "$here/rdma-machine-init.sh" "$work/boot/init"
{
    for name in "${!FERROW_@}" "${!FI_@}" "${!RUST_@}"; do printf 'export %s=%q\n' "$name" "${!name}"; done
    echo "cd ${PWD@Q} && exec ${*@Q}"
} >"$work/outcome/command"
(cd "$work/boot" && find . | cpio --create --quiet --format newc) >"$work/initrd"

timeout --foreground "$limit" qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G -no-reboot \
    -nodefaults -display none -serial stdio \
    -kernel "$images/vmlinuz" -initrd "$work/initrd" -append 'console=ttyS0 loglevel=0 panic=-1' \
    -virtfs local,mount_tag=files,path=/,readonly=on,security_model=none,multidevs=remap \
    -virtfs "local,mount_tag=outcome,path=$work/outcome,security_model=none" </dev/null
[[ -s $work/outcome/status ]] || { echo "error: the machine stopped before $1 ended" >&2 && exit 1; }
exit "$(<"$work/outcome/status")"
