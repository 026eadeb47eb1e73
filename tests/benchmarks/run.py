"""Measure actorflow beside its peers, and say which targets are met.

Exits with 1 if a workload failed. A missed target is only reported, since it depends on the machine.
"""

import argparse
import sys

import isolation
import peers
import report
from bench import Bench
from rows import DEFAULT_GROUPS, GROUPS


def parse_arguments():
    listing = "\n".join(f"  {group}: {' '.join(row.name for row in rows)}" for group, rows in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"groups and their rows:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", metavar="GROUP_OR_ROW", help=f"or 'all'; the default is: {' '.join(DEFAULT_GROUPS)}"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--install-only", action="store_true", help="install the peers and measure nothing")
    mode.add_argument("--ours-only", action="store_true", help="measure only actorflow")
    mode.add_argument("--peers-only", action="store_true", help="measure only the peers")
    mode.add_argument("--reuse-peers", action="store_true", help="measure actorflow against the peers' last figures")
    arguments = parser.parse_args()

    names = set(arguments.names or DEFAULT_GROUPS)
    known = {row: {"all", group, row.name} for group, rows in GROUPS.items() for row in rows}
    if unknown := names.difference(*known.values()):
        parser.error(f"no group or row is called {', '.join(sorted(unknown))}; --help lists them")
    return arguments, [row for row, aliases in known.items() if names & aliases]


def main():
    arguments, rows = parse_arguments()
    if arguments.install_only:
        peers.install()
        return 0

    measure_peers = not (arguments.ours_only or arguments.reuse_peers)
    if measure_peers and any(workload.is_peer for row in rows for workload in row.workloads()):
        peers.install()
    report.print_setting(peers.versions(), isolated=bool(isolation.namespace_prefix()), reused=arguments.reuse_peers)

    bench = Bench(measure_ours=not arguments.peers_only, measure_peers=measure_peers, reuse=arguments.reuse_peers)
    outcomes = [bench.outcome(row) for row in rows]
    report.print_table(outcomes)
    return int(any(result.error for outcome in outcomes for result in outcome.results()))


if __name__ == "__main__":
    sys.exit(main())
