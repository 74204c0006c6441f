"""One drill: send the jobs while the faults strike, let things settle, and gather the evidence."""

import itertools
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.drill import leftovers, workload
from tests.drill.evidence import Case, Evidence, gather
from tests.drill.faults import Faults
from tests.drill.ground import POOL, TARGETS

_SETTLING_S = 120  # a node that has lost its coordinator waits for 90


def drill(ground, seed, jobs):
    """Goes on until `jobs` have been accepted. Returns the evidence, and the faults that struck."""
    evidence, began = Evidence(), time.monotonic()
    user, faults = workload.User(ground, evidence), Faults(ground, evidence)
    orders = iter(workload.orders(random.Random(seed), jobs * 5))
    places, done = threading.Semaphore(jobs), itertools.count(1)

    def work_in(project):
        while places.acquire(blocking=False) and (order := next(orders, None)):
            evidence.cases.append(case := Case(order, project, time.time()))
            user.see_through(case)
            case.ended = time.time()
            if not case.job:
                places.release()
            elif (count := next(done)) % 50 == 0:
                print(f"{count} jobs in {time.monotonic() - began:.0f} s", file=sys.stderr)

    with faults.striking(random.Random(seed)), ThreadPoolExecutor() as terminals:
        list(terminals.map(work_in, ground.projects))

    if unnamed := [case for case in evidence.cases if not case.job]:
        for case in user.find(unnamed):
            user.collect(case)
    for host in ground.hosts.values():  # a `clean` that was killed has not named them
        evidence.cleaned.update(path.name for path in host.root.glob("cleaned/*"))
    evidence.leftovers = _leftovers(ground)
    for case in evidence.cases:
        gather(case, ground.witness)
    return evidence, faults.history


def _leftovers(ground):
    for target in TARGETS:  # any contact revives what has lost both its supervisor and its watchdog
        ground.ferry("clean", "--dry-run", "--on", target)
    deadline = time.monotonic() + _SETTLING_S
    while (found := leftovers.still_going(ground)) and time.monotonic() < deadline:
        time.sleep(0.5)
    gpus = ground.lab.json("gpus", "--on", POOL)
    found += [f"GPU {gpu['index']} is {gpu['state']}" for gpu in gpus if gpu["state"] != "free"]
    for target in reversed(TARGETS):  # the pool before its host, which keeps the pool's jobs
        status, account, stderr = ground.ferry("clean", "--json", "--on", target)
        kept = [{"id": f"on {target}", "reason": stderr}] if status else json.loads(account)["kept"]
        found += [f"job {job['id']}: {job['reason']}" for job in kept]
    found += [entry for ledger in ground.ledgers for entry in leftovers.in_ledger(ledger)]
    found += leftovers.on_laptop(ground.lab.home) + leftovers.on_kubernetes(ground.k8s)
    for host in ground.hosts.values():
        found += leftovers.on_host(host.root) + leftovers.in_error_log(host.root)
    return found
