"""spark-submit jobs/run.py CONFIG --set day=2026-01-31"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
