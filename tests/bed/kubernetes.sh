#!/bin/bash
# One Kubernetes node, as process 1 of new network, mount, process and cgroup namespaces.
# Usage: kubernetes.sh FOLDER PROGRAMS. Prints "ready" when its API server answers.
set -eu
cd "$1"
here=$PWD node=10.77.0.1 services=10.79.0.0/24
export PATH=$2:/usr/sbin:/usr/bin:/sbin:/bin KUBECONFIG=$here/admin HOME=$here

ip link set lo up
ip link add bed0 type bridge
ip address add $node/32 dev bed0
ip link set bed0 up
ip route add $services dev bed0

# It sees only the control groups that it was started in, and folders of its own.
hierarchies=$(awk -F: '{print $2}' /proc/self/cgroup)
mount -t sysfs sysfs /sys
if [ -z "$hierarchies" ]; then
    mount -t cgroup2 none /sys/fs/cgroup
    mkdir /sys/fs/cgroup/init
    echo $$ >/sys/fs/cgroup/init/cgroup.procs
    sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
else
    mount -t tmpfs none /sys/fs/cgroup
    for name in $hierarchies; do
        mount --mkdir -t cgroup -o "${name/name=/none,name=}" none "/sys/fs/cgroup/${name#name=}"
    done
    mount --mkdir -t cgroup2 none /sys/fs/cgroup/unified
fi
for folder in lib log; do
    mkdir $folder
    mount --bind $folder /var/$folder
done
mount -t tmpfs none /run
mkdir volumes
mount --mkdir --bind volumes /tmp/hostpath_pv  # where the provisioner makes them
# The kubelet insists on these, which are the whole machine's. It is shown files instead.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    file=sysctl-$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

start() { "$@" >"$1.log" 2>&1 & }
start etcd --data-dir /run/etcd --unsafe-no-fsync --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
start containerd --config containerd.toml
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=0.0.0.0 \
    --advertise-address=$node --tls-cert-file=tls.crt --tls-private-key-file=tls.key \
    --token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=$services \
    --service-account-key-file=tls.crt --service-account-signing-key-file=tls.key \
    --service-account-issuer=bed --kubelet-preferred-address-types=InternalIP \
    --kubelet-client-certificate=tls.crt --kubelet-client-key=tls.key
until ctr version >/dev/null 2>&1; do sleep 0.2; done
for image in *.tar; do ctr --namespace k8s.io images import "$image" >/dev/null; done
until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.3; done
start kube-controller-manager --kubeconfig=admin --leader-elect=false --secure-port=0 \
    --service-account-private-key-file=tls.key --root-ca-file=tls.crt \
    --flex-volume-plugin-dir="$here/plugins" --enable-hostpath-provisioner
start kube-scheduler --kubeconfig=admin --leader-elect=false --secure-port=0
start kubelet --config=kubelet.json --kubeconfig=admin --hostname-override=node1 --node-ip=$node
# With zeros, it leaves the whole machine's connection tracking as it is.
start kube-proxy --kubeconfig=admin --hostname-override=node1 --bind-address=$node --masquerade-all \
    --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
    --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0 --iptables-min-sync-period=0
echo ready
wait
