"""spark-submit jobs/report.py CONFIG"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
