#!/bin/sh
# Runs one container, in a mount namespace of its own: container.sh ROOT BINARY ARGUMENT...
#
#   VOLUMES       a line for each: its propagation, its source, and its place in the container
#   CAPABILITIES  as setpriv takes them, or empty for a privileged container
#   STATUS        a file to show as /proc/self/status, or empty
set -eu
root=$1 binary=$2
shift 2

mount -t tmpfs image "$root"
cd "$root"
mkdir -p proc sys usr/bin lib lib64
touch usr/bin/tidegate setpriv
mount --bind "$binary" usr/bin/tidegate
mount --bind "$(command -v setpriv)" setpriv
# Unlike the image's, the binary under test needs the C library.
mount --bind -o ro /lib lib
mount --bind -o ro /lib64 lib64
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys

echo "$VOLUMES" | while read -r propagation source place; do
    mkdir -p "$source" "./$place"
    mount --rbind "$source" "./$place"
    mount "--make-$propagation" "./$place"
done
mount -o remount,bind,ro .

[ -z "$STATUS" ] || mount --bind "$STATUS" "proc/$$/status"
[ -n "$CAPABILITIES" ] || exec chroot . /usr/bin/tidegate "$@"
mount --bind -o ro proc/sys proc/sys
exec chroot . /setpriv --no-new-privs --inh-caps=-all --bounding-set="$CAPABILITIES" /usr/bin/tidegate "$@"
