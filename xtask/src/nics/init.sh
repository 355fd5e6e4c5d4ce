#!/bin/busybox sh
# The guest's first process. It moves to the machine's own root, under a layer that takes the writes, and runs /job there.
# If a step fails it exits, and the kernel's panic ends QEMU.
set -e
/bin/busybox --install -s /bin
export PATH=/bin
modules=$(cat /modules)
for module in $modules; do
    modprobe "$module"
done

mkdir -p /machine /layer /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 machine /machine
mount -t tmpfs tmpfs /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/machine,upperdir=/layer/upper,workdir=/layer/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mount -t tmpfs tmpfs /new/run
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
# The checkout may be in /tmp, so that stays in sight, and TMPDIR is this.
mkdir /new/run/tmp
mkdir -p /new/usr/lib/modules
mount -t tmpfs tmpfs /new/usr/lib/modules
ln -s "$(cat /module-folder)" "/new/usr/lib/modules/$(uname -r)"
cp /job /bin/busybox /new/run

# Setting the terminal waits for its output to drain.
# shellcheck disable=SC2016 # The next shell expands it.
exec switch_root /new /bin/sh -c '/bin/sh /run/job; echo "guest: exit status $?"; /run/busybox stty onlcr; /run/busybox reboot -f'
