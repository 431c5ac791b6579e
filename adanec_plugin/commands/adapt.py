"""`adanec adapt`."""

from argparse import Namespace

from ..utils.tables import Table, escape_control_codes
from .adaptation import adapt_model
from .model_files import check_output


def run_adapt(args: Namespace) -> None:
    """Adds an expert to `args.model`, and prints its PSNR on the held-out pairs."""
    check_output(args, args.model)
    report = adapt_model(args.pairs, args.model, args.out, args.name, args.steps)
    pair_count = len(report.scores)
    named_scores = [*report.scores.items(), (f"Mean of {pair_count}", report.means)]
    rows = [[name, *(f"{score:.2f}" for score in scores)] for name, scores in named_scores]
    Table("PSNR on the pairs that were held out", ["", "Photo", "Before", "After"], rows).print_table()
    routing = f"Its new expert '{report.domain}' got {report.routed_count} of these {pair_count}."
    print(escape_control_codes(f"Wrote {args.out}. {routing}"))
    _, psnr_before, psnr_after = report.means
    if not report.routed_count:
        print("The router assigned none of them to the new domain; try more pairs.")
    elif psnr_after > psnr_before:
        print(f"It gains {psnr_after - psnr_before:.2f} dB.")
    else:
        print("It does not help; try more pairs, and check that they are aligned.")
