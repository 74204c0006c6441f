"""How starting and planning grow with the number of nodes."""

import json
import random
import time

from benchmarks.figures import Figure, medians
from gpuferry.agent.distributed.data import shards
from gpuferry.core.model.topology import Topology, place_tasks

FEW, MANY = 2, 8
REPLICAS = 3


def measure(lab):
    yield _starting(lab)
    yield _planning()


def _starting(lab):
    names = [f"node{number}" for number in range(MANY)]
    for name in names:
        lab.host(name, relay={"round_trip_s": 0.03})
    lab.write("train.py", "print('started')")

    def start(count):
        time.sleep(1)  # for the last job's processes to end
        began = time.perf_counter()
        hosts = f"--on={','.join(names[:count])}"
        client = lab.start("run", hosts, f"--nodes={count}", "--launcher=none", "train.py")
        assert all(b"started" in client.stdout.readline() for _ in range(count))
        seconds = time.perf_counter() - began
        assert client.wait() == 0
        return seconds

    many, few = medians(lambda: start(MANY), lambda: start(FEW))
    detail = f"{many * 1000:.0f} ms; {FEW} hosts {few * 1000:.0f} ms"
    return Figure(f"starting on {MANY} hosts", many / few, "x", detail, at_most=2)


def _planning():
    def planner(nodes, partitions):
        chance, holdings = random.Random(0), {f"node{n}": {} for n in range(nodes)}
        names = list(holdings)
        for number in range(partitions):
            partition = shards.Partition(chance.randrange(10**6, 10**9))
            for node in chance.sample(names, REPLICAS):
                holdings[node][f"part-{number:06}"] = partition

        answers = map(json.loads, map(json.dumps, holdings.values()))  # as the nodes send them
        holdings = {
            node: {name: shards.Partition(*row) for name, row in answer.items()}
            for node, answer in zip(names, answers, strict=True)
        }

        def plan():
            began = time.perf_counter()
            place_tasks(Topology(nodes=nodes), list(shards.assign(holdings)))
            return time.perf_counter() - began

        return plan

    large, small = medians(planner(1000, 100_000), planner(100, 10_000))
    detail = f"{large * 1000:.0f} ms; a tenth of each {small * 1000:.0f} ms"
    return Figure(
        "planning 1,000 nodes, 100,000 partitions", large / small, "x", detail, at_most=15
    )
