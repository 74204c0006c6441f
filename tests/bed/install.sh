#!/bin/sh
# Installs what the tests and benchmarks run against, on Debian or Ubuntu.
# Usage: install.sh VENV. Leaves VENV/python3.8 leading to the oldest Python that a host may have.
set -eu
venv=$(cd "$1" && pwd)
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo

missing=
for package in openssh-client openssh-server rsync tcsh fish zsh gcc libc6-dev util-linux git \
    chromium libpam-systemd dbus lmod iproute2 munge slurmctld slurmd slurm-client slurmdbd mariadb-server \
    default-jdk-headless maven openssl python3 containerd runc containernetworking-plugins \
    busybox-static iptables docker-registry python3-pip-whl fuse3 sshfs openssh-sftp-server \
    exfat-fuse exfatprogs; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
        missing="$missing $package"
done
if [ -n "$missing" ]; then
    # The tests start their own servers. These two files keep the packages' from starting.
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        printf '#!/bin/sh\nexit 101\n' | $sudo install /dev/stdin /usr/sbin/policy-rc.d
        trap '$sudo rm /usr/sbin/policy-rc.d' EXIT
    fi
    case $missing in *openssh-server*) $sudo install -D /dev/null /etc/ssh/sshd_not_to_be_run ;; esac
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
fi

if [ ! -x "$venv/python3.8" ]; then
    if python=$("$venv/bin/uv" python find --no-project --system 3.8 2>/dev/null); then
        :
    elif command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$venv/old" --channel conda-forge python=3.8
        python=$venv/old/bin/python3.8
    else
        "$venv/bin/uv" python install --no-bin --install-dir "$venv/old" 3.8
        python=$(ls "$venv"/old/*/bin/python3.8 | head -n 1)
    fi
    ln -sf "$python" "$venv/python3.8"
fi

# What jobs are tested with, each in VENV/NAME.
from_pypi() {
    name=$1 && shift
    if [ ! -e "$venv/$name/ready" ]; then
        "$venv/bin/uv" venv --quiet --clear --python "$venv/bin/python" "$venv/$name"
        "$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/$name" "$@"
        touch "$venv/$name/ready"
    fi
}
from_conda() {
    name=$1 && shift
    if [ ! -e "$venv/$name/ready" ] && command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$venv/$name" --channel conda-forge "$@"
        touch "$venv/$name/ready"
    fi
}
# tf_keras asks for the CUDA build of TensorFlow.
echo 'tensorflow; sys_platform == "none"' >"$venv/overrides"
from_pypi tensorflow 'tensorflow-cpu==2.22.*' 'keras==3.16.*' 'tf-keras==2.22.*' tensorboard \
    'pyignite==0.6.*' --overrides "$venv/overrides"
from_pypi tensorflow-cuda 'tensorflow==2.22.*' # for its GPU kernels, without NVIDIA's libraries
from_pypi jax 'jax==0.10.*'
from_pypi jupyter 'jupyterlab==4.*'
from_pypi spark 'pyspark==4.*' pyarrow 'pandas<3' --editable "$(dirname "$0")/../.."
from_conda kubernetes 'kubernetes-server=1.34' 'kubernetes-node=1.34' 'kubernetes-client=1.34' etcd
from_conda apptainer 'apptainer=1.4'
from_conda python36 python=3.6
from_conda rclone rclone
from_conda torch python=3.12 pytorch-cpu numpy
from_conda horovod 'horovod=0.28.1=*cpu*' 'tensorflow=2.15.*=cpu*' 'pytorch=2.1.*=cpu*'

if [ ! -e "$venv/ignite/ready" ]; then
    mvn --quiet --batch-mode --file "$(dirname "$0")/ignite/pom.xml" \
        dependency:copy-dependencies -DoutputDirectory="$venv/ignite"
    touch "$venv/ignite/ready"
fi
