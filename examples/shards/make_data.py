"""Leave some partitions on a host: `ferry run --on gpu4 --gpus 0 make_data.py 0 1 2`."""

import random
import sys
from pathlib import Path

folder = Path.home() / "ferry-example-data"
folder.mkdir(exist_ok=True)
for number in map(int, sys.argv[1:]):
    generator = random.Random(number)
    with open(folder / f"part-{number}.csv", "w") as partition:
        for _ in range(500):
            x = generator.uniform(-1, 1)
            print(x, 3 * x + 2 + generator.gauss(0, 0.1), sep=",", file=partition)
