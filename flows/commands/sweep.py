"""`cmbrl sweep`."""

import argparse
import signal

from cmbrl.flows.options import params_from
from cmbrl.flows.sweep.plan import Sweep


def main(args: argparse.Namespace) -> int:
    params, methods = params_from(args), args.methods.split(",")
    where, selection = (args.workers, args.scheduler), (args.select, args.select_on)
    sweep = Sweep(params, args.out, methods, args.seeds, args.grid, *where, *selection)
    if args.serve:
        from cmbrl.flows.sweep.deployment import serve

        serve(sweep)
        return 0
    from cmbrl.flows.sweep.running import run_sweep

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return 1 if run_sweep(sweep).failed else 0
