"""python jobs/federated.py [--output FOLDER]"""

import sys

from sparkfeat.workflow.cli import main

if __name__ == "__main__":
    sys.exit(main(["demo-federated", *sys.argv[1:]]))
