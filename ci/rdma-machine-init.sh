#!/busybox sh
# shellcheck shell=dash
# The first process of the machine that ci/rdma-machine.sh boots. If it fails, the machine stops.
set -eu
/busybox mkdir /bin /files /outcome
/busybox --install /bin
while read -r module; do insmod "/modules/$module"; done </modules/in-order

mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro files /files
mount -t 9p -o trans=virtio outcome /outcome
mount -t proc none /files/proc
mount -t sysfs none /files/sys
mount -t devtmpfs none /files/dev
mkdir /files/dev/shm
for folder in dev/shm run; do mount -t tmpfs none "/files/$folder"; done

export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run
ip link set lo up
ip address add 10.77.0.1/24 dev dummy0
ip link set dummy0 up
chroot /files rdma link add roce type rxe netdev dummy0
ulimit -l unlimited

status=0
chroot /files /bin/bash -c "$(cat /outcome/command)" || status=$?
echo "$status" >/outcome/status
poweroff -f
