"""`python -m headrace.load_tests.gpu` prints the table, a row at a time."""

import sys

import torch

from headrace.backends.cuda.gpu import Gpu, obstacle

if reason := obstacle(0):
    sys.exit(f"This benchmark needs a GPU, and {reason}.")

from headrace.load_tests.gpu.table import Sizes, measure

gpu = Gpu(0)
print(f"{gpu.name}, torch {torch.__version__}\n")
print("| measure | result | target on an H100 |\n| --- | --- | --- |")
for row in measure(gpu, Sizes()):
    print("|", " | ".join(row), "|", flush=True)
