#!/bin/busybox sh
# The guest's first process. If a step fails it exits, and the kernel's panic ends QEMU.
set -e
/bin/busybox --install -s /bin
# The real ip and tc are in /usr/bin, ahead of busybox's.
export PATH=/usr/bin:/bin TIDEGATE_BIN=/usr/bin/tidegate
mkdir -p /proc /sys /dev /tmp /run /var/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t bpf bpf /sys/fs/bpf
modules=$(cat /modules)
for module in $modules; do
    modprobe "$module"
done

filters=$(cat /filter)
status=0
for test in /tests/*; do
    echo "guest: running ${test##*/}"
    # shellcheck disable=SC2086 # There may be several filters, or none.
    "$test" --include-ignored --nocapture --test-threads=1 --color=never $filters || status=1
done
echo "guest: exit status $status"
# Setting the terminal waits for its output to drain.
stty onlcr
reboot -f
