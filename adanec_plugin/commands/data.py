"""`adanec data check`, `adanec data pack` and `adanec options`."""

from argparse import Namespace
from pathlib import Path

from ..config.data import AnySetOptions, SetOptions, TrainingDataOptions
from ..config.options import Options
from ..config.package_paths import OPTIONS_DIRECTORY
from ..config.reading import read_stages
from ..utils.errors import AdanecError, raise_if_any
from ..utils.files import reject_existing, write_bytes

SAMPLES_PER_SET = 8


def collect_sets(args: Namespace) -> dict[str, tuple[AnySetOptions, TrainingDataOptions | None]]:
    """Returns set name -> its options and, if it is trained on, the options of `datasets.train`."""
    if args.directory:
        return {
            args.directory.resolve().name: (
                SetOptions(root=[args.directory]),
                TrainingDataOptions(mix={"folder": 1}),
            )
        }
    stages = [stage for stage in read_stages(args.opt, args.force_yml) if isinstance(stage, Options)]
    sets: dict[str, tuple[AnySetOptions, TrainingDataOptions | None]] = {}
    for options in stages:
        training_names = options.training_data.set_names if options.is_train else []
        for name in options.set_names:
            if name in training_names or name not in sets:
                sets[name] = (
                    options.locate_set(name),
                    options.datasets.train if name in training_names else None,
                )
    return sets


def run_check(args: Namespace) -> None:
    """Decodes every image of the sets, prints a table, and writes a contact sheet of training samples."""
    from ..data.base_dataset import FileDataset
    from ..data.builder import build_dataset, build_dataset_entry
    from ..data.inspection import INSPECTION_COLUMNS, draw_contact_sheet, inspect_collection
    from ..data.layouts import LQ_ROLE
    from ..photo_io.writing import write_image
    from ..utils.random_streams import create_rng
    from ..utils.tables import Table

    rows, errors, samples = [], [], {}
    for name, (set_options, training_data) in collect_sets(args).items():
        try:
            dataset = build_dataset(build_dataset_entry(name, set_options, "train"))
            if args.directory and isinstance(dataset, FileDataset) and not dataset.images.has_role(LQ_ROLE):
                dataset = build_dataset(
                    build_dataset_entry(name, set_options.model_copy(update={"synthesis": "zhang"}), "train")
                )
            if not isinstance(dataset, FileDataset):
                rows.append(
                    [name, str(getattr(set_options, "type", "")), str(len(dataset.names)), "", "", ""]
                )
            for collection in getattr(dataset, "collections", ()):
                row, read_errors = inspect_collection(collection)
                rows.append(row)
                errors += read_errors
            dataset.check_images(training=bool(training_data and args.opt))
            if training_data and (args.opt or rows[-1][1] != "photos"):
                rng = create_rng(name)
                samples[name] = [
                    dataset.draw_sample(int(i), training_data, rng)
                    for i in rng.integers(len(dataset), size=SAMPLES_PER_SET)
                ]
        except AdanecError as error:
            errors.append(str(error))
    Table("Sets", INSPECTION_COLUMNS, rows).print_table()
    if samples:
        # The default name is this command's own, so running it again redraws the sheet.
        sheet_path = args.out or Path("adanec_samples.jpg")
        reject_existing(sheet_path, args.overwrite or not args.out)
        write_image(sheet_path, draw_contact_sheet(samples))
        print(f"Training samples, inputs above ground truth: {sheet_path}")
    raise_if_any(errors, "These sets have errors:")
    print("Nothing is wrong.")


def run_pack(args: Namespace) -> None:
    """Writes each set as an LMDB under `args.out`."""
    from ..data import file_backends
    from ..data.collection import ImageCollection

    named_sets = collect_sets(args).items()
    sets = {
        name: ImageCollection(name, set_options)
        for name, (set_options, _) in named_sets
        if isinstance(set_options, SetOptions)
    }
    output_paths = {name: args.out if args.directory else args.out / f"{name}.lmdb" for name in sets}
    if existing := [str(path) for path in output_paths.values() if path.exists()]:
        raise AdanecError(f"Already there: {', '.join(existing)}. Remove that, or choose another output.")
    for name, collection in sets.items():
        image_count = file_backends.pack_lmdb(collection.backend, output_paths[name])
        print(f"Packed {image_count} images into {output_paths[name]}.")


def run_copy_options(args: Namespace) -> None:
    """Copies the shipped options files to `args.out`."""
    files = [
        path.relative_to(OPTIONS_DIRECTORY)
        for path in OPTIONS_DIRECTORY.rglob("*")
        if path.suffix in (".yml", ".txt")
    ]
    if existing := next((args.out / file for file in files if (args.out / file).exists()), None):
        raise AdanecError(f"{existing} exists; choose another directory.")
    for file in files:
        write_bytes(args.out / file, (OPTIONS_DIRECTORY / file).read_bytes())
    print(f"Copied {len(files)} files to {args.out}.")
