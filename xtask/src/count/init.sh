#!/bin/busybox sh
# The first process of the guest that counts instructions.
set -e
/bin/busybox --install -s /bin
export PATH=/usr/bin:/bin
mkdir -p /proc /sys /dev /tmp /run /var/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
modprobe veth

status=0
count "$(cat /connections)" || status=1
echo "guest: exit status $status"
# Setting the terminal waits for its output to drain.
stty onlcr
reboot -f
