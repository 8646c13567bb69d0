"""Times whole processes on data made for the purpose. See docs/performance.md.

python -m benchmarks [--peers BIN] [--folder DIR] [GROUP ...]
"""

import argparse
import compileall
import tempfile
from pathlib import Path

import ckptdiff
from benchmarks import groups
from benchmarks.timing import Bench

GROUPS = {name: run for name, run in vars(groups).items() if getattr(run, "is_group", False)}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
parser.add_argument("--folder", help="where to make the data; it needs 33 GB")
parser.add_argument(
    "--peers", type=Path, help="the bin folder of an environment with the other tools"
)
parser.add_argument("--runs", type=int, default=7)
arguments = parser.parse_args()

compileall.compile_dir(Path(ckptdiff.__file__).parent, quiet=1)  # as installing it does
print("| Command | Seconds | Peak MB |\n|---|--:|--:|")
for name in arguments.groups or GROUPS:
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        GROUPS[name](Bench(Path(folder), arguments.runs, arguments.peers))
