# The guest's boot: a node with systemd, containerd, the dev driver and kubelet, and a shell on port 23.
until test -e /run/systemd/private; do sleep 1; done
mkdir -p /var/lib /var/log /etc/kubernetes/manifests
mount -t tracefs tracefs /sys/kernel/tracing
mount -t ext4 /dev/vda /var/lib
mkdir -p /var/lib/kubelet
ln -sfn /run /var/run
hostname localhost
echo root:x:0:0::/:/bin/sh >/etc/passwd
echo 127.0.0.1 localhost >/etc/hosts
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
for image in /images/*; do ctr -n k8s.io images import --local "$image" >/dev/null; done
echo "the node is up"
sleep 1000d
