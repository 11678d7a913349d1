"""What SkipSpikes and Recover save, and what they cost: python -m benchmarks.healing --help"""

import argparse

from . import cost, faults, healthy, picture

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.healing", description=__doc__)
    parts = parser.add_subparsers(required=True)
    for part in (faults, healthy, cost, picture):
        name, summary = part.__name__.rpartition(".")[2], part.__doc__.partition("\n")[0]
        own = parts.add_parser(name, help=summary, description=part.__doc__)
        part.add_arguments(own)
        own.set_defaults(main=part.main)
    arguments = parser.parse_args()
    arguments.main(arguments)
