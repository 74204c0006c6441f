"""What goes wrong, at moments and in an order that the seed decides."""

import os
import random
import re
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.drill import census
from tests.drill.ground import TARGETS

_MEAN_GAP_S = 0.6
_MOST_FOR_EACH_JOB = 4
_LONGER_THAN_SSH_WAITS_S = 22


class Faults:
    def __init__(self, ground, evidence):
        self.history = []
        self._ground = ground
        self._evidence = evidence
        self._busy = defaultdict(threading.Lock)
        self._is_over = threading.Event()
        self._weights = {
            self.kill_client: 6,
            self.kill_agent: 6,
            self.kill_supervisor: 8,
            self.kill_dispatcher: 2,
            self.kill_guard: 2,
            self.kill_keeper: 2,
            self.kill_coordinator: 0.5,
            self.evict_pod: 0.5,
            self.evict_holder: 0.2,
            self.stall_disk: 2,
            self.cut_link: 3,
            self.freeze_link: 2,
            self.restart_sshd: 1.5,
            self.restart_slurmctld: 1,
            self.fill_host_disk: 3,
            self.fill_client_disk: 1.5,
            self.clean: 5,
        }

    @contextmanager
    def striking(self, chance):
        """On leaving, all that they broke has been put right."""
        with ThreadPoolExecutor(16) as threads:
            mending = threads.submit(self._mend_slurm)
            schedule = threads.submit(self._follow_schedule, chance, threads)
            try:
                yield
            finally:
                self._is_over.set()
                for strike in schedule.result():
                    strike.result()
                mending.result()

    def kill_client(self, chance):
        if clients := self._ground.clients():
            chance.choice(clients).kill()
        return bool(clients)

    def kill_agent(self, chance):
        return self._kill(chance, "agent", "standby")

    def kill_supervisor(self, chance):
        return self._kill(chance, "supervisor")

    def kill_dispatcher(self, chance):
        return self._kill(chance, "dispatcher")

    def kill_guard(self, chance):
        return self._kill(chance, "guard")

    def kill_keeper(self, chance):
        return self._kill(chance, "keeper")

    def kill_coordinator(self, chance):
        return self._kill(chance, "coordinator")

    def evict_pod(self, chance):
        return self._evict(chance, "gpuferry/job")

    def evict_holder(self, chance):
        return self._evict(chance, "!gpuferry/job")

    def stall_disk(self, chance):
        name, disk = chance.choice(
            [item for item in self._ground.disks.items() if item[1].can_stall]
        )
        with self._alone("stall", name):
            for _ in range(chance.randint(1, 5)):  # once, or over and over, as on a slow disk
                with disk.stalled():
                    time.sleep(chance.uniform(0.1, 2))
                time.sleep(0.02)
        return True

    def cut_link(self, chance):
        self._host(chance).relay.cut()
        return True

    def freeze_link(self, chance):
        host = self._host(chance)
        with self._alone("link", host.name):
            host.relay.freeze()
            is_long = chance.random() < 0.05
            self._is_over.wait(_LONGER_THAN_SSH_WAITS_S if is_long else chance.uniform(0.2, 3))
            host.relay.thaw()
        return True

    def restart_sshd(self, chance):
        host = self._host(chance)
        with self._alone("sshd", host.name):
            sessions = census.sessions_of(host.process.pid)
            host.stop()
            for session in sessions:
                _signal(session, signal.SIGKILL)
            time.sleep(chance.uniform(0, 1))
            host.start()
        return True

    def restart_slurmctld(self, chance):
        with self._alone("slurmctld"):
            self._ground.cluster.signal_controller(signal.SIGTERM)
            time.sleep(chance.uniform(0, 2))
            self._ground.cluster.start_controller()
        return True

    def fill_host_disk(self, chance):
        return self._fill(self._host(chance).name, chance)

    def fill_client_disk(self, chance):
        return self._fill("laptop", chance)

    def clean(self, chance):
        [target] = chance.choices(TARGETS, [2, 3, 4, 1])
        status, _, stderr = self._ground.ferry("clean", "--on", target)
        self._evidence.complaints.append((f"clean: {status}", stderr))
        return True

    def _follow_schedule(self, chance, threads):
        strikes, first = [], chance.sample(list(self._weights), len(self._weights))
        while not self._is_over.wait(chance.expovariate(1 / _MEAN_GAP_S)):
            accepted = sum(bool(case.job) for case in self._evidence.cases)
            if len(strikes) >= len(self._weights) + _MOST_FOR_EACH_JOB * accepted:
                continue  # on a starved machine, no job would ever get between two faults
            [fault] = chance.choices(list(self._weights), self._weights.values())
            fault = first.pop() if first else fault  # so that a short run meets every kind
            strikes.append(threads.submit(self._strike, fault, random.Random(chance.random())))
        return strikes

    def _mend_slurm(self):
        """Do as its administrator would about the two faults that a restart gives Slurm 22.05."""
        cluster, was_stuck, earlier = self._ground.cluster, False, set()
        while not self._is_over.wait(3):
            nodes = cluster.run("sinfo", "-hN", "-O", "StateLong,GresUsed:40")
            is_stuck = bool(re.search(r"(idle|planned) +gpu:\w+:[1-9]", nodes))
            if is_stuck and was_stuck:  # the GPUs of an idle node count as taken, for good
                self.restart_slurmctld(random.Random(0))
            was_stuck = is_stuck and not was_stuck
            unlaunched = cluster.never_launched()
            for job in unlaunched & earlier:
                cluster.requeue(job)
            earlier = unlaunched - earlier

    def _strike(self, fault, chance):
        began = time.time()
        if fault(chance):
            self.history.append((began, time.time(), fault.__name__))

    def _fill(self, name, chance):
        disk, is_greedy = self._ground.disks[name], chance.random() < 0.5
        with self._alone("disk", name), disk.full():
            for _ in range(chance.randint(4, 40)):
                time.sleep(0.05)
                if is_greedy:  # like another program that goes on writing
                    disk.fill()
        return True

    def _evict(self, chance, selector):
        k8s = self._ground.k8s
        running = k8s.get("pods", f"--selector={selector}", "--field-selector=status.phase=Running")
        if running:
            about = chance.choice(running)["metadata"]
            self._evidence.evicted.add(about["labels"].get("gpuferry/job"))
            with suppress(AssertionError):  # it has gone meanwhile
                k8s.evict(about["name"])
        return bool(running)

    def _kill(self, chance, *roles):
        """Many of them are brief, so it lies in wait for a while."""
        for _ in range(20):
            found = census.roles(self._ground.lab)
            pids = sorted(pid for pid, role in found.items() if role in roles)
            if pids and self._kill_in_role(chance.choice(pids), roles):
                return True
            if self._is_over.wait(0.1):
                break
        return False

    def _kill_in_role(self, pid, roles):
        """It is stopped and looked at again, since a fork can have become something else."""
        _signal(pid, signal.SIGSTOP)
        if (role := census.role_of(pid)) not in roles:
            _signal(pid, signal.SIGCONT)
            return False
        if role in ("keeper", "coordinator"):
            self._evidence.bereaved.update(census.jobs_of(pid))
        return _signal(pid, signal.SIGKILL)

    def _host(self, chance):
        return chance.choice(list(self._ground.hosts.values()))

    def _alone(self, *what):
        return self._busy[what]


def _signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)
        return True
    return False
