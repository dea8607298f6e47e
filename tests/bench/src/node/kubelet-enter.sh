# Enters the new cgroups and namespaces, and becomes kubelet.sh there.
if [ $# = 0 ]; then
    for cgroup in $CGROUPS; do echo $$ >"$cgroup/cgroup.procs"; done
    exec "$UNSHARE" --cgroup sh -eu "$0" inside
fi
# In version 2, a cgroup that holds processes can't hand its controllers down to kubelet's.
if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
    for cgroup in $CGROUPS; do
        mkdir "$cgroup/node"
        echo $$ >"$cgroup/node/cgroup.procs"
    done
fi
exec "$UNSHARE" --mount --propagation unchanged --pid --uts --ipc --kill-child sh -eu kubelet.sh
