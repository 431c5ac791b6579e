"""`adanec remove`."""

import sys
from argparse import Namespace

from ..inference.files.batch import VIDEO_EXTRA_HELP
from ..inference.files.planning import is_video
from ..inference.remover import load
from ..utils.errors import format_names
from ..utils.tables import escape_control_codes

# The flags that `Remover.remove_files` takes as keyword arguments.
FORWARDED_FLAGS = (
    *("overwrite", "domain", "reflection", "compare", "save_weights", "report", "strip_private"),
    *("native", "short_side", "weights", "skip_below", "force", "strength", "mask"),
    *("self_ensemble", "format", "videos"),
)


def run_remove(args: Namespace) -> int:
    """Cleans `args.inputs` and prints a summary. Returns the exit status: 1 if any photo failed."""
    model = load(args.model, args.mode, args.device, precision=args.precision, memory=args.memory)
    outcome = model.remove_files(
        args.inputs, args.out, **{key: getattr(args, key) for key in FORWARDED_FLAGS}
    )
    messages = []
    if outcome.ignored:
        messages.append(f"Ignored files without an image extension: {format_names(outcome.ignored)}.")
    if outcome.unread_videos:
        messages.append(f"Skipped {format_names(outcome.unread_videos)}. {VIDEO_EXTRA_HELP}")
    if outcome.skipped:
        messages.append(f"Skipped the outputs of earlier runs: {format_names(outcome.skipped)}.")
    messages += [
        f"Kept but did not clean {record}: {format_names(paths)}."
        for record, paths in outcome.uncleaned.items()
    ]
    messages += [f"Dropped {record}: {format_names(paths)}." for record, paths in outcome.dropped.items()]
    messages += [f"error: {failure}" for failure in outcome.failures]
    for message in messages:
        print(escape_control_codes(message), file=sys.stderr)

    copied_count = len(outcome.clear)
    photo_count = len(outcome.written) + len(outcome.failures)
    noun = "files" if any(map(is_video, [*args.inputs, *outcome.written])) else "photos"
    summary = f"Cleaned {len(outcome.written) - copied_count} of {photo_count} {noun} into {args.out}."
    if copied_count:
        summary += f" Left the pixels of {copied_count} unchanged, as judged free of reflections;"
        summary += " --force --overwrite cleans those."
    if outcome.earlier:
        summary += f" {len(outcome.earlier)} had been done already."
    print(summary)
    return 1 if outcome.failures else 0
