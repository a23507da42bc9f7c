"""spark-submit jobs/predict.py CONFIG"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
