"""Counts the small random cases in which an op on the CPU exceeds the accuracy bound, and lists them."""

import argparse
import random

import torch

from fastproto.diagnostics.accuracy import worst
from fastproto.diagnostics.cases import SPECS

SIZES = [1, 1, 2, 3, 5, 8, 17, 40]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.accuracy", description=__doc__)
    parser.add_argument("--cases", type=int, default=4000)
    cases = parser.parse_args().cases
    beyond = 0
    for seed in range(cases):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        spec = rng.choice(SPECS)
        sizes = {axis: rng.choice(SIZES) for axis in spec.axes}
        dtype = rng.choice(DTYPES)
        mean = rng.choice([0, 0, 0, 1000])
        share, where = worst(spec, spec.make(sizes, (), dtype, optional=rng.random() < 0.5, mean=mean))
        if share > 1:
            beyond += 1
            print(f"{share:.2f} times the bound: {spec.title}, {where}, {sizes}, {dtype}, mean {mean}, seed {seed}")
    print(f"{beyond} of {cases:,} cases exceed the bound")


if __name__ == "__main__":
    main()
