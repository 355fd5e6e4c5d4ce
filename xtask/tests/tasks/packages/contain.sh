#!/bin/sh
# Runs the entrypoint of the image that is unpacked beside this file, with only the mounts of a container.
set -eu
here=$(dirname "$0")
root=$here/bundle/rootfs
[ -n "${HAS_OWN_MOUNTS-}" ] || HAS_OWN_MOUNTS=1 exec unshare --mount "$0" "$@"
mkdir -p "$root/proc" "$root/sys" "$root$here"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount --bind "$here" "$root$here"
exec chroot "$root" /usr/bin/tidegate "$@"
