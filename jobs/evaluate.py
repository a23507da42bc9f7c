"""spark-submit jobs/evaluate.py CONFIG"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
