"""Real pairs of an input (`lq`) and its ground truth (`gt`)."""

from numpy.random import Generator

from ..config.data import TrainingDataOptions
from ..photo_io.formats import ImageFile
from ..photo_io.pixels import to_float
from ..photo_io.reading import open_image
from ..registry import DATASETS
from ..utils.errors import format_names
from .base_dataset import FileDataset, read_layers
from .layouts import GT_ROLE, LQ_ROLE, find_parallel_directories
from .samples import Sample
from .transforms import augment_images


@DATASETS.register
class PairedReflectionDataset(FileDataset):
    """Real `lq` images with their `gt`, aligned or not. For testing, `gt` is optional.

    Args:
        opt: Dataset options from `build_dataset_options`. `opt["set"]` follows `SetOptions`.
    """

    supports_device_sampling = True

    def check_images(self, training: bool) -> None:
        if not self.images.has_role(LQ_ROLE):
            raise self.images.create_error("it has no blended photos, so it needs the option `synthesis`")
        if not self.settings.layout and self.images.layout == "photos":
            directories = find_parallel_directories(self.names)
            if directories:
                raise self.images.create_error(
                    f"the directories {format_names(directories)} contain the same file names, as pairs do. "
                    "Rename them to input and gt, or set `layout: photos` if they are unpaired"
                )
        if training and not self.images.has_role(GT_ROLE):
            raise self.images.create_error(
                "it has no ground truth; set the option `synthesis` to generate training pairs"
            )
        super().check_images(training)

    def open_file(self, index: int) -> ImageFile:
        name = self.get_scene(index).files[LQ_ROLE]
        file = open_image(self.images.backend.get_source(name), self.images.backend.root / name)
        return file if file.size == self[index].lq.shape[:2] else super().open_file(index)

    def __getitem__(self, index: int) -> Sample:
        files = self.get_scene(index).files
        images = [self.images.read_image(files[role]) for role in (LQ_ROLE, GT_ROLE) if role in files]
        return self.build_sample(index, [to_float(self.resize_for_scoring(pixels)) for pixels in images])

    def draw_sample(self, index: int, data_options: TrainingDataOptions, rng: Generator) -> Sample:
        images = read_layers(self.images, self.get_scene(index), data_options.short_side[1])
        return self.build_sample(index, augment_images(images, data_options, rng))
