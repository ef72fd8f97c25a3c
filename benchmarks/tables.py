"""`clinfer run` with a random forest on tables of 100,000 and 1,000,000 rows: whole times and peak memory.

    python -m benchmarks.tables [ROWS...]

The exit status is 1 if a label differs from scikit-learn's.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import print_header, print_row

# In a process of its own: a child's peak memory would otherwise start from this one's.
PREPARE = """
import sys, numpy as np
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

rng = np.random.default_rng(0)
x = rng.standard_normal((2000, 8), np.float32)
y = np.where(x[:, 0] > x[:, 1], "yes", "no")
forest = RandomForestClassifier(51, max_depth=8, random_state=0).fit(x, y)
open("forest.onnx", "wb").write(to_onnx(forest, x[:1]).SerializeToString())
x = rng.standard_normal((1000, 8)).round(4)
lines = "".join(",".join(map(str, row)) + "\\n" for row in x.tolist())
open("labels.txt", "w").write("\\n".join(forest.predict(x)))
for rows in sys.argv[1:]:
    open(rows + ".csv", "w").write("a,b,c,d,e,f,g,h\\n" + lines * (int(rows) // 1000))
"""


def main() -> None:
    counts = sys.argv[1:] or ["100000", "1000000"]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-c", PREPARE, *counts], cwd=scratch, check=True)
        labels, output = Path(scratch, "labels.txt").read_text().split(), Path(scratch, "out.csv")
        command = [sys.executable, "-m", "clinfer", "run", f"{scratch}/forest.onnx", "-o", str(output)]
        subprocess.run([*command, f"{scratch}/{counts[0]}.csv", "--no-background"], check=True)
        print_header(["Rows", "Clock, s", "Processors, s", "Peak memory, MB"])
        for rows in counts:
            started = time.perf_counter()
            _, status, used = os.wait4(
                os.posix_spawn(command[0], [*command, f"{scratch}/{rows}.csv"], os.environ), 0
            )
            figures = time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1000
            print_row([f"{int(rows):,}", *(f"{figure:.1f}" for figure in figures)])
            with output.open() as file:
                right = sum(line.startswith(f'"{labels[(n - 1) % 1000]}"') for n, line in enumerate(file))
            if status or right != int(rows) // 1000 * 1000:
                sys.exit(1)


if __name__ == "__main__":
    main()
