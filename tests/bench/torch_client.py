"""One PyTorch process that does what a bench-client does."""

import json
import statistics
import sys
import time

import torch


def main(seconds):
    bias, x = torch.randn(4096).cuda(), torch.randn(4096).pin_memory()
    y = torch.empty(4096).pin_memory()

    def job():
        start = time.perf_counter()
        y.copy_(torch.nn.functional.gelu(x.cuda(non_blocking=True) + bias))
        return (time.perf_counter() - start) * 1e6

    job()
    print("ready", flush=True)
    sys.stdin.read()
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        times.append(job())
    print(json.dumps({"rate": len(times) / seconds, "median": statistics.median(times)}))


if __name__ == "__main__":
    main(float(sys.argv[1]))
