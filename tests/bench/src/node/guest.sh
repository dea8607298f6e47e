# What kubelet and containerd expect of a machine, and a bare guest lacks.
mkdir -p /dev/shm /var/lib /var/log /runtime/usr
ln -s /usr/local/bin /runtime/usr/bin
ln -s /run /var/run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
sed 's/[a-z_]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
echo root:x:0:0::/:/bin/sh >/etc/passwd
touch /etc/hosts /etc/resolv.conf
