"""`python -m benchmarks [TOPIC ...]` runs the topics on one core and prints their rows."""

import importlib
import os
import sys

if __name__ == "__main__":
    # Before NumPy loads: every library then sees one core, and the kernels that suit it.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    for topic in sys.argv[1:]:
        for row in importlib.import_module(f"benchmarks.{topic}").rows():
            first = "" if row.first is None else f" (first {row.first:.3g})"
            print(
                f"{row.ratio:7.2f}x (aim {row.target}) {row.job}: {row.ours:.3g} s{first}; "
                f"{row.peer} {row.theirs:.3g} s{'' if row.as_good else '; OUR ANSWER IS WORSE'}",
                flush=True,
            )
