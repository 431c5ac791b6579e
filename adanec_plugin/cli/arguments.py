"""Every command's arguments. `command` names the function under `commands/` that takes them."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from ..config.package_paths import resolve_model_path
from ..utils.version import __version__


def parse_path(text: str) -> Path:
    """Returns `text` as a path, with `~` expanded."""
    return Path(text).expanduser()


def parse_positive_int(text: str) -> int:
    """Returns `text` as an integer of at least 1."""
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    """Returns the height and the width in `text`, such as 480x640."""
    if not (match := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX×]\s*([1-9]\d{0,4})\s*", text)):
        raise ArgumentTypeError(f"expected a height and a width below 100000, as in 480x640, not '{text}'")
    return int(match[1]), int(match[2])


def add_command(commands: Any, name: str, function: str, summary: str) -> ArgumentParser:
    """Adds the subcommand `name`, which runs `function` ("module.name" under `commands/`)."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=function)
    text = (
        "a Python file or module that registers your networks, losses, metrics or datasets; may be repeated"
    )
    parser.add_argument(
        "--import", dest="imports", action="append", default=[], metavar="FILE_OR_MODULE", help=text
    )
    return parser


def add_options(parser: ArgumentParser, default: str | None = None) -> None:
    """Adds `-opt` and `--force_yml`."""
    text = "an options file; the shipped ones are found by name"
    parser.add_argument("-opt", "--opt", required=not default, default=default, metavar="FILE", help=text)
    add_overrides(parser)


def add_overrides(parser: ArgumentParser) -> None:
    """Adds `--force_yml` to `parser`."""
    text = "change options, as in train:total_iter=100; of one stage, as in stages:NAME:train:total_iter=100"
    parser.add_argument("--force_yml", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=text)


def add_run_flags(parser: ArgumentParser) -> None:
    """Adds the flags of the commands that run stages."""
    parser.add_argument(
        "--redo", action="store_true", help="repeat tests; move aside a run whose inputs changed"
    )
    parser.add_argument("--dry-run", action="store_true", help="check everything, run one step, keep nothing")
    launchers = ["none", "pytorch", "slurm"]
    parser.add_argument("--launcher", choices=launchers, default="none", help="only slurm needs naming")
    parser.add_argument(
        "--auto_resume", action="store_true", help="BasicSR's flag; AdaNEC's runs always resume"
    )
    parser.add_argument("--debug", action="store_true", help="log, save and validate often, as debug_NAME")
    parser.add_argument("--local_rank", "--local-rank", help=SUPPRESS)


def add_output(parser: ArgumentParser, metavar: str) -> None:
    """Adds `-o` and `--overwrite`."""
    parser.add_argument("-o", "--out", type=parse_path, required=True, metavar=metavar)
    parser.add_argument("--overwrite", action="store_true", help="replace existing results")


def add_optional_model(parser: ArgumentParser) -> None:
    """Adds the positional argument MODEL."""
    text = "default: the starter model"
    parser.add_argument(
        "model", type=resolve_model_path, nargs="?", default="starter", metavar="MODEL", help=text
    )


def add_device(parser: ArgumentParser) -> None:
    """Adds `--device` and `--precision`."""
    parser.add_argument("--device", help="such as cpu or cuda:1; default: a GPU if there is one")
    text = "default: float16 on a GPU, and float32 on a CPU"
    parser.add_argument(
        "--precision", choices=["auto", "float32", "float16", "bfloat16"], default="auto", help=text
    )


def add_protocol(parser: ArgumentParser) -> None:
    """Adds `--protocol` and `--short-side`."""
    protocols = ["native", "errnet", "ragnet", "multiple32"]
    parser.add_argument("--protocol", choices=protocols, default="native", help="whose resizing and rounding")
    parser.add_argument(
        "--short-side",
        type=lambda text: text if text == "native" else parse_positive_int(text),
        metavar="N",
        help="in place of the protocol's; or `native`",
    )


def add_stage_commands(commands: Any) -> None:
    """Adds the subcommands that run options files to `commands`."""
    demo_parser = add_command(
        commands, "demo", "stages.run_demo", "train and test a small AdaNEC in minutes, with no download"
    )
    demo_parser.add_argument(
        "--out", type=parse_path, default=Path("demo"), metavar="DIR", help="default: demo"
    )
    add_overrides(demo_parser)
    add_run_flags(demo_parser)
    for name, summary, default in (
        ("train", "train one stage", None),
        ("test", "score a model", None),
        ("pipeline", "run every stage in order, skipping those already finished", None),
        ("domain-gap", "train a classifier to tell the training sets apart", "domain_gap.yml"),
    ):
        parser = add_command(commands, name, f"stages.run_{name.replace('-', '_')}", summary)
        add_options(parser, default)
        add_run_flags(parser)
        if name in ("test", "pipeline"):
            parser.add_argument(
                "--self-ensemble",
                dest="force_yml",
                action="append_const",
                const="test:self_ensemble=true",
                help="average each tested model over an image's four flips",
            )
    copy_parser = add_command(
        commands, "options", "data.run_copy_options", "copy the shipped options files, to edit them"
    )
    copy_parser.add_argument("out", type=parse_path, metavar="DIR")


def add_remove_command(commands: Any) -> None:
    """Adds the subcommand `remove` to `commands`."""
    parser = add_command(commands, "remove", "remove.run_remove", "remove reflections from photos and videos")
    parser.add_argument(
        "inputs", type=parse_path, nargs="+", metavar="INPUT", help="photos, videos, or directories of them"
    )
    add_output(parser, "DIR_OR_FILE")
    parser.add_argument(
        "--strength", type=float, default=1, metavar="S", help="0 is the photo itself; default 1; at most 2"
    )
    parser.add_argument(
        "--mask",
        type=parse_path,
        metavar="FILE",
        help="change only its white part; or a directory of masks, by name",
    )
    parser.add_argument("--report", action="store_true", help="also write DIR/report.html and DIR/report.csv")
    parser.add_argument(
        "--strip-private", action="store_true", help="drop position, camera data and all other metadata"
    )
    parser.add_argument(
        "--model", type=resolve_model_path, default="starter", help="a model file; default: the starter model"
    )
    parser.add_argument(
        "--mode", choices=["of", "ni"], help="fuse outputs, or interpolate networks; default: the model's own"
    )
    scale = parser.add_mutually_exclusive_group()
    scale.add_argument("--native", action="store_true", help="run the network at full resolution")
    scale.add_argument(
        "--short-side", type=parse_positive_int, metavar="N", help="the working size to run the network at"
    )
    routing = parser.add_mutually_exclusive_group()
    routing.add_argument("--domain", action="store_true", help="give all photos their mean routing")
    routing.add_argument(
        "--weights", type=float, nargs="+", metavar="W", help="fixed weights, one per expert"
    )
    parser.add_argument(
        "--skip-below", type=float, default=0, metavar="W", help="don't run experts of less weight"
    )
    parser.add_argument("--reflection", action="store_true", help="also write DIR/reflection/")
    parser.add_argument("--compare", action="store_true", help="also write before and after to DIR/compare/")
    parser.add_argument("--save-weights", action="store_true", help="also write the routing to DIR/weights/")
    parser.add_argument("--self-ensemble", action="store_true", help="average over the photo's four flips")
    parser.add_argument("--format", metavar="EXTENSION", help="convert every photo, as to png; default: keep")
    parser.add_argument("--no-videos", dest="videos", action="store_false", help="skip videos in directories")
    add_device(parser)
    parser.add_argument(
        "--memory", type=float, metavar="GB", help="what the networks may use; default: most of what is free"
    )
    parser.add_argument(
        "--force", action="store_true", help="clean photos that are judged free of reflections too"
    )


def add_model_commands(commands: Any) -> None:
    """Adds the subcommands that write model files to `commands`."""
    parser = add_command(
        commands, "import", "model_files.run_import", "make a model file from checkpoints and other models"
    )
    parser.add_argument(
        "files",
        type=resolve_model_path,
        nargs="+",
        metavar="FILE",
        help="checkpoints, model files, `starter`, or a download such as `rdnet`",
    )
    add_output(parser, "MODEL")
    parser.add_argument(
        "--vgg", type=parse_path, metavar="FILE", help="VGG-19's weights; default: download them"
    )
    parser.add_argument("--domains", nargs="+", metavar="NAME", help="a name for each network")
    parser.add_argument(
        "--short-side", type=parse_positive_int, metavar="N", help="the working size for `adanec remove`"
    )
    parser.add_argument("--half", action="store_true", help="store the weights in 16 bits")
    parser.add_argument(
        "--name-priors", action="store_true", help="name priors by their hub address; don't hold them"
    )
    parser.add_argument(
        "--network", metavar="YAML", help="network_g of a BasicSR checkpoint, as in '{type: ERRNet}'"
    )

    parser = add_command(commands, "adapt", "adapt.run_adapt", "add an expert for your own glass and camera")
    parser.add_argument(
        "pairs", type=parse_path, metavar="PAIRS_DIR", help="with input/ and gt/, or another layout"
    )
    add_output(parser, "MODEL")
    parser.add_argument(
        "--model", type=resolve_model_path, default="starter", help="default: the starter model"
    )
    parser.add_argument("--name", metavar="DOMAIN", help="of the new expert; default: the directory's")
    parser.add_argument(
        "--steps", type=parse_positive_int, default=200, metavar="N", help="of fine-tuning; default: 200"
    )

    parser = add_command(
        commands, "merge", "model_files.run_merge", "turn an ensemble into one plain network"
    )
    parser.add_argument("model", type=resolve_model_path, metavar="MODEL")
    add_output(parser, "MODEL")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--weights", type=float, nargs="+", metavar="W", help="one per expert")
    source.add_argument(
        "--images", type=parse_path, metavar="DIR", help="use the mean routing over these photos"
    )

    parser = add_command(commands, "profile", "profile.run_profile", "print a model's size, speed and memory")
    add_optional_model(parser)
    parser.add_argument("--size", type=parse_size, default=(256, 256), metavar="HxW", help="default: 256x256")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_device(parser)

    parser = add_command(
        commands, "export", "model_files.run_export", "write a model as ONNX, or one network for BasicSR"
    )
    add_optional_model(parser)
    add_output(parser, "FILE.onnx|FILE.pth")
    parser.add_argument(
        "--native", action="store_true", help="leave resizing and residual upsampling out of the graph"
    )


def add_data_commands(commands: Any) -> None:
    """Adds the subcommands that read datasets and result directories to `commands`."""
    parser = add_command(
        commands, "score", "score.run_score", "score directories of outputs against the ground truth"
    )
    text = (
        "directories of outputs, with gains over the first; then the ground truth, or a dataset in any layout"
    )
    parser.add_argument("directories", type=parse_path, nargs="+", metavar="DIR", help=text)
    parser.add_argument("--no-truth", action="store_true", help="the last of several holds outputs too")
    parser.add_argument("--json", action="store_true", help="print JSON, with every image's scores")
    add_protocol(parser)
    parser.add_argument(
        "--quote", metavar="SET", help="add the published scores for this set, such as real20"
    )
    parser.add_argument(
        "-o", "--out", type=parse_path, metavar="DIR", help="also write CSV, LaTeX and an HTML page"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing results")
    parser.add_argument(
        "--pictures", type=parse_positive_int, default=20, metavar="N", help="images on that page"
    )
    text = "any in BasicSR's registry, or lpips; default: psnr ssim lmse ncc, or without a truth, niqe"
    parser.add_argument("--metrics", nargs="+", metavar="NAME", help=text)

    parser = add_command(
        commands, "figure", "figure.run_figure", "draw results beside the input and the truth"
    )
    parser.add_argument("outputs", type=parse_path, nargs="+", metavar="RESULT_DIR")
    parser.add_argument("truths", type=parse_path, metavar="TRUTH_DIR", help="or a dataset in any layout")
    add_output(parser, "FILE[.pdf|.png]")
    parser.add_argument("--input", type=parse_path, metavar="DIR", help="default: the dataset's inputs")
    parser.add_argument("--images", nargs="+", metavar="NAME", help="default: three, evenly spaced")
    parser.add_argument("--labels", nargs="+", metavar="TEXT", help="default: the directories' names")
    parser.add_argument(
        "--crop",
        type=int,
        nargs=4,
        action="append",
        metavar=("LEFT", "TOP", "WIDTH", "HEIGHT"),
        help="the region to enlarge, once or for each image; default: where the input's error is largest",
    )
    parser.add_argument(
        "--metrics", nargs="+", default=["psnr", "ssim"], metavar="NAME", help="default: psnr ssim"
    )
    add_protocol(parser)

    actions = commands.add_parser("data", help="check or pack the data sets").add_subparsers(
        required=True, metavar="ACTION"
    )
    for name, summary, default_output in (
        ("check", "print what each set holds and what is wrong; draw training samples", "adanec_samples.jpg"),
        ("pack", "write each set as LMDB, for the option packed_root", None),
    ):
        parser = add_command(actions, name, f"data.run_{name}", summary)
        source = parser.add_mutually_exclusive_group(required=True)
        source.add_argument("-opt", "--opt", metavar="FILE", help="the sets that this options file uses")
        source.add_argument("directory", type=parse_path, nargs="?", metavar="DIR", help="one set")
        add_overrides(parser)
        parser.add_argument(
            "-o",
            "--out",
            type=parse_path,
            required=not default_output,
            help=default_output and f"default: {default_output}",
        )
        if default_output:
            parser.add_argument("--overwrite", action="store_true", help="replace an existing picture")


def build_parser() -> ArgumentParser:
    """Returns the parser of the `adanec` command."""
    parser = ArgumentParser("adanec", description="Train, evaluate and use single-image reflection removal.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in add_remove_command, add_stage_commands, add_data_commands, add_model_commands:
        add(commands)
    return parser
