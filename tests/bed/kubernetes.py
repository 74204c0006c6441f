"""A real one-node Kubernetes with no way out, and namespaces in it that grant only ferry's Role."""

import itertools
import json
import os
import re
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from gpuferry.backends.kubernetes.manifests import STOCK_IMAGE
from tests.bed import cgroups, images, needs
from tests.bed.inbox import Inbox
from tests.bed.waiting import eventually

WITHOUT_PYTHON = "bed/shell:1"
GPUS = 4
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
ON_KUBERNETES = [pytest.mark.heavy, pytest.mark.xdist_group("kubernetes")]

_MANUAL = Path(__file__).parents[2] / "docs" / "kubernetes.md"


@contextmanager
def running(folder):
    with ExitStack() as stack:
        yield Kubernetes(folder, stack)


class Kubernetes:
    def __init__(self, folder, stack):
        needs.root()
        for program in ("containerd", "runc", "iptables"):
            needs.program(program)
        needs.program("ip", "iproute2")
        self.programs = Path(sys.prefix, "kubernetes/bin")
        if not (self.programs / "kubelet").exists():
            needs.missing("needs Kubernetes: make test-all")
        self.folder = folder
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "ada")}
        self._numbers = itertools.count()
        self._configure()
        entry = "".join(
            f"echo $$ >{g}/cgroup.procs; " for g in stack.enter_context(cgroups.in_all())
        )
        isolate = "unshare --net --mount --cgroup --pid --fork --kill-child --mount-proc"
        script = ["bash", Path(__file__).with_suffix(".sh"), folder, self.programs]
        command = ["sh", "-c", f'{entry}exec {isolate} "$@"', "sh", *script]
        self._process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(self._process.kill)
        assert self._process.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", f"--net=/proc/{self._process.pid}/ns/net"]
        eventually(self._is_ready, 90)
        capacity = {"status": {"capacity": {"nvidia.com/gpu": str(GPUS)}}}
        self.kubectl("patch", "node/node1", "--subresource=status", "-p", json.dumps(capacity))
        self.kubectl("label", "node/node1", "nvidia.com/gpu.product=NVIDIA-A100-PCIE-40GB")
        self.kubectl("label", "node/node1", "nvidia.com/gpu.memory=40960")
        storage = {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": "disks", "annotations": {DEFAULT_CLASS: "true"}},
            "provisioner": "kubernetes.io/host-path",
        }
        self.kubectl("create", "-f-", given=storage)
        eventually(lambda: "nvidia.com/gpu" in self.get("nodes")[0]["status"]["allocatable"])

    def kubectl(self, *arguments, given=None):
        command = [*self.enter, self.programs / "kubectl", *arguments]
        done = subprocess.run(
            command,
            env={
                "PATH": os.environ["PATH"],
                "HOME": self.folder,
                "KUBECONFIG": self.folder / "admin",
            },
            input=given and json.dumps(given),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))["items"]

    @contextmanager
    def namespace_for(self, lab):
        namespace = Namespace(self, f"lab{next(self._numbers)}", lab)
        try:
            yield namespace
        finally:
            namespace.kubectl("delete", "jobs,services,pvc", "--all", "--wait=false")
            namespace.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")

    def config_for(self, user, namespace="default"):
        cluster = {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": f"{self.folder}/tls.crt",
        }
        context = {"cluster": "bed", "user": user, "namespace": namespace}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "bed",
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": name, "context": context} for name in ("bed", "cloud:a/b")],
        }

    def _is_ready(self):
        nodes = self.get("nodes")
        return nodes and not nodes[0]["spec"].get("taints")

    def _configure(self):
        folder = self.folder
        (folder / "cni").mkdir(parents=True)
        certificate = "req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=bed"
        names = ["-addext", "subjectAltName=IP:127.0.0.1,IP:10.77.0.1,IP:10.79.0.1"]
        openssl = [needs.program("openssl"), *certificate.split(), *names]
        subprocess.run(openssl, cwd=folder, check=True, capture_output=True)
        images.shell(folder / "shell.tar", WITHOUT_PYTHON, "sleep", "2147483647")
        images.python(folder / "python.tar", STOCK_IMAGE)
        (folder / "tokens.csv").write_text(
            "{admin},admin,1,system:masters\n{ada},ada,2\n".format(**self.tokens)
        )
        (folder / "containerd.toml").write_text(
            f"""version = 2
            [plugins."io.containerd.internal.v1.opt"]
            path = "{folder}/opt"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{WITHOUT_PYTHON}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
            """
        )
        services = {"dst": "10.79.0.0/24"}
        addresses = {"type": "host-local", "subnet": "10.78.0.0/24", "routes": [services]}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "10.77.0.1",
            "authentication": {
                "anonymous": {"enabled": False},
                "webhook": {"enabled": False},
                "x509": {"clientCAFile": f"{folder}/tls.crt"},
            },
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "maxOpenFiles": 10000,
            "nodeStatusUpdateFrequency": "2s",
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            "resolvConf": "",
            "volumePluginDir": f"{folder}/plugins",
            **dict.fromkeys(("failCgroupV1", "failSwapOn", "makeIPTablesUtilChains"), False),
        }
        for name, content in {
            "admin": self.config_for("admin"),
            "kubelet.json": kubelet,
            "cni/10.conflist": {"cniVersion": "1.0.0", "name": "bed", "plugins": [bridge]},
        }.items():
            (folder / name).write_text(json.dumps(content))


class Namespace:
    """It becomes the lab's default target, `k8s`. Its user has the Role that the manual gives."""

    def __init__(self, cluster, name, lab):
        self.cluster = cluster
        self.name = name
        self._lab = lab
        # With no limit on its processor, a holder is quicker, and many fit the one node.
        self._settings, self._mounts = {"holder_resources.cpu": "0"}, {}
        self._pod = {}
        cluster.kubectl("create", "namespace", name)
        role = yaml.safe_load(
            re.search(r"```yaml\n(.*?kind: Role\n.*?)```", _MANUAL.read_text(), re.S)[1]
        )
        self.create(role)
        self.kubectl(
            "create", "rolebinding", "ada", "--role", role["metadata"]["name"], "--user=ada"
        )
        (lab.home / "bin").mkdir()
        wrapper = lab.home / "bin" / "kubectl"
        wrapper.write_text(
            f'#!/bin/sh\nexec {" ".join(cluster.enter)} {cluster.programs}/kubectl "$@"\n'
        )
        wrapper.chmod(0o755)
        lab.env.update(
            PATH=f"{wrapper.parent}:{lab.env['PATH']}", KUBECONFIG=str(lab.home / "kubeconfig")
        )
        self.log_in("ada")
        self.configure()

    def log_in(self, user):
        (self._lab.home / "kubeconfig").write_text(json.dumps(self.cluster.config_for(user)))

    def kubectl(self, *arguments, **how):
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, **how)

    def create(self, manifest):
        self.kubectl("create", "-f-", given=manifest)

    def get(self, *arguments):
        return self.cluster.get(f"--namespace={self.name}", *arguments)

    def objects(self):
        """Without claims that are being deleted, which takes Kubernetes a moment."""
        found = self.get("jobs,pods,secrets,services,pvc", "--selector=gpuferry/holder")
        return sorted(
            f"{item['kind']}/{item['metadata']['name']}"
            for item in found
            if item["kind"] != "PersistentVolumeClaim"
            or "deletionTimestamp" not in item["metadata"]
        )

    def pods(self, job, phase="Running"):
        """Their names, by index."""
        found = self.get("pods", f"--selector=gpuferry/job={job}")
        return sorted(p["metadata"]["name"] for p in found if p["status"]["phase"] == phase)

    def running(self, job):
        """Its running pods, once the API server has heard of any."""
        return eventually(lambda: self.pods(job))

    def holders(self):
        """The names of the holder's running pods."""
        found = self.get(
            "pods", "--selector=!gpuferry/job", "--field-selector=status.phase=Running"
        )
        return [p["metadata"]["name"] for p in found if "deletionTimestamp" not in p["metadata"]]

    def in_holder(self, script):
        return self.kubectl("exec", *self.holders(), "--", "sh", "-c", script)

    def inbox(self):
        """On the address of the pods' gateway, which exists once a pod has run."""
        self._lab.ferry("run", "--gpus=0", "--", "true")
        return Inbox(self._lab, self.cluster.enter, "10.78.0.1")

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        self.kubectl("create", f"--raw={path}", "-f-", given=eviction)

    def signal_pods(self, job, number):
        """Their first processes, from outside, as the kernel does. Returns the ids."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_first = re.search(r"NSpid:.*\t1\n", (process / "status").read_text())
                if is_first and job.encode() in (process / "cmdline").read_bytes():
                    os.kill(int(process.name), number)
                    found.append(int(process.name))
        return found

    def configure(self, **settings):
        self._settings.update(settings)
        lines = [
            f"{key.replace('_', '-')} = {json.dumps(value)}"
            for key, value in self._settings.items()
            if value is not None
        ]
        head = f'default = "k8s"\n[targets.k8s]\non = "k8s:bed/{self.name}"\n'
        self._lab.configure(head + "\n".join(lines))

    def patch(self, mounts=(), **pod):
        """`mounts` are paths of this machine, by their places in the pod."""
        self._mounts.update(mounts)
        self._pod.update(pod)
        named = {f"own{n}": pair for n, pair in enumerate(self._mounts.items())}
        shown = [{"name": name, "mountPath": str(to)} for name, (to, _) in named.items()]
        volumes = [{"name": name, "hostPath": {"path": str(p)}} for name, (_, p) in named.items()]
        container = {"name": "ferry", "volumeMounts": shown, **self._pod.get("container", {})}
        others = {key: value for key, value in self._pod.items() if key != "container"}
        patch = {"spec": {"volumes": volumes, "containers": [container], **others}}
        (self._lab.home / "ferry" / "patch.yaml").write_text(yaml.safe_dump(patch))
        self.configure(patch="patch.yaml")

    def show_frameworks(self):
        """Mount the frameworks' environments, the libraries they load, and the lab's folder."""
        libraries = next(Path("/usr/lib").glob("*-linux-gnu"))
        shown = (sys.prefix, sys.base_prefix, libraries, self._lab.folder)
        self.patch({path: path for path in shown})

    def show_gpus(self, number):
        """As NVIDIA's runtime would, but to every pod."""
        gpus = self._lab.gpus(number)
        self.patch(
            {gpus.folder: gpus.folder, "/usr/local/bin/nvidia-smi": gpus.folder / "nvidia-smi"}
        )
        return gpus

    def add_volume(self):
        folder, name = self._lab.folder / "volume", f"{self.name}-volume"
        folder.mkdir()
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        for kind, spec in {
            "PersistentVolume": {"capacity": size, "hostPath": {"path": str(folder)}},
            "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": name},
        }.items():
            spec = {**spec, **modes}
            self.create(
                {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            )
        self.configure(volume=name)
        return folder
