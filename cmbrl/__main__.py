import sys

from cmbrl.flows.cli import main

if __name__ == "__main__":
    sys.exit(main())
