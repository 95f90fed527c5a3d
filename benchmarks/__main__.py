"""`python -m benchmarks [TOPIC ...]` runs each topic in a process of its own.

With `--write`, the topics' tables in docs/performance.md are replaced, and its chart is redrawn.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks import page
from benchmarks.harness import run_topic

TOPICS = [
    "small",
    "curves",
    "many",
    "everyday",
    "differential",
    "inference",
    "descent",
    "linear",
    "regression",
    "clusters",
    "networks",
    "studies",
    "command",
    "scale",
]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "topics", nargs="*", default=TOPICS, metavar="TOPIC", help=", ".join(TOPICS)
    )
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # Peers get the kernels that suit them.
        os.environ.pop(name, None)
    for topic in options.topics:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(run_topic, topic).result()
        if options.write:
            page.write(topic, found)
