# The guest's boot: a node with containerd, the dev driver and kubelet, and a shell on port 23.
mount --make-rshared /
mkdir -p /dev/pts /dev/shm /var/lib /var/log /etc/kubernetes/manifests
mount -t devpts devpts /dev/pts
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tracefs tracefs /sys/kernel/tracing
mount -t ext4 /dev/vda /var/lib
mkdir -p /var/lib/kubelet
ln -s /run /var/run
hostname localhost
echo root:x:0:0::/:/bin/sh >/etc/passwd
echo 127.0.0.1 localhost >/etc/hosts
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
touch /etc/resolv.conf
# Debian's default of 3 keeps tracepoints from all but CAP_SYS_ADMIN, which the confined agent lacks.
echo 2 >/proc/sys/kernel/perf_event_paranoid

# Pods have the upper half of QEMU's network, so they need no address translation.
ip addr add 10.96.0.15/25 dev eth0
ip link set eth0 up
ip route add default via 10.96.0.2
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/ipv4/conf/eth0/proxy_arp

nc -ll -p 23 -e sh &
containerd --config /etc/containerd.toml >/var/log/containerd 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 1; done
for image in /images/*; do ctr -n k8s.io images import "$image" >/dev/null; done
echo "the node is up"
sleep 1000d
