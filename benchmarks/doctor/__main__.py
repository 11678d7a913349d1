"""How often the doctor is right, and what it costs: python -m benchmarks.doctor --help"""

import argparse

from . import bugs, cost, faults

parser = argparse.ArgumentParser(prog="python -m benchmarks.doctor", description=__doc__)
parts = parser.add_subparsers(required=True)
for name, part in {"bugs": bugs, "faults": faults, "cost": cost}.items():
    summary = part.__doc__.partition("\n")[0]
    own = parts.add_parser(name, help=summary, description=part.__doc__)
    part.add_arguments(own)
    own.set_defaults(main=part.main)
arguments = parser.parse_args()
arguments.main(arguments)
