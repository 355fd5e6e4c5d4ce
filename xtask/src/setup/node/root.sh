# Makes root.ext4 in the current folder: Debian with systemd and containerd, and the files of ./extra.
# Arguments: the release, then the lines of its sources.list. It runs as root, with mounts of its own.
set -eu
release=$1
shift
trap 'rm -rf --one-file-system root' EXIT
mmdebstrap --mode=root --variant=essential \
    --include=systemd,systemd-sysv,dbus,kmod,iproute2,iptables,bpftool,containerd,runc,containernetworking-plugins \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$release" root "$@"
cp -R extra/. root
# busybox has made an index of the modules that kmod cannot read.
chroot root depmod "$(ls extra/usr/lib/modules)"
systemctl() { chroot root systemctl --quiet "$@"; }
systemctl enable lab-network.service lab-shell.socket
systemctl disable containerd.service
# There is no udev to announce a terminal, and emulation makes every needless unit slow.
systemctl mask getty.target serial-getty@ttyS0.service systemd-logind.service timers.target
echo '127.0.0.1 localhost' > root/etc/hosts
: > root/etc/resolv.conf
mkfs.ext4 -q -E lazy_itable_init=0 -d root root.ext4 3G
chown --reference=. root.ext4
