# The first process of kubelet's namespaces. Only the stand's own directory is shared with others.
mount -t proc proc /proc
for dir in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs $dir; done
printf %s "$HIERARCHIES" | while read -r cgroup top; do mount --bind "$cgroup" "$top"; done

for sysctl in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    copy=/run/$(basename $sysctl)
    cat /proc/sys/$sysctl >"$copy"
    mount --bind "$copy" /proc/sys/$sysctl
done

# Pods use the node's network, but the runtime is not ready without a network's description.
mkdir /run/cni
echo '{"cniVersion": "0.4.0", "name": "none", "type": "loopback"}' >/run/cni/none.conf
containerd --config containerd.toml >containerd.log 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 1; done
ctr -n k8s.io images import "$IMAGE"

for _ in first restart; do
    echo "kubelet is starting"
    "$KUBELET" --config kubelet.json --kubeconfig "$KUBECONFIG" --root-dir "$ROOT" \
        --hostname-override "$NODE" --node-ip 127.0.0.1 || true
done
