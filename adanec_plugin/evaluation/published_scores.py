"""Published scores of other methods, grouped by the protocol that they were measured with."""

from collections.abc import Iterator

from .records import SetResult

PUBLISHED_IMAGE_COUNTS = {"real20": 20, "solid": 200, "postcard": 199, "wild": 55, "nature20": 20}
# Protocol -> method -> PSNR/SSIM of those sets, in order. docs/reproducing.md has the sources.
PUBLISHED_SCORES = {
    "errnet": {
        "ERRNet": "22.89/.803 24.87/.896 22.04/.876 24.25/.853",
        "ERRNet + AdaNEC": "- - - 25.26/.890",
    },
    "ragnet": {"RAGNet": "22.95/.793 26.15/.903 23.67/.879 25.53/.880"},
    "multiple32": {
        "DSRNet, setting I": "24.23/.820 26.28/.914 24.56/.908 25.68/.896",
        "DSRNet, setting II": "23.91/.818 26.74/.920 24.83/.911 26.11/.906",
        "DSIT, setting I": "25.06/.836 26.81/.919 25.63/.924 27.06/.910",
        "DSIT, setting II": "25.22/.836 27.27/.932 25.58/.922 27.40/.918 26.77/.847",
        "RDNet": "25.58/.846 26.78/.921 26.33/.922 27.70/.915",
    },
}
# Protocol -> the short sides of Real20. The later papers start from the dataset bundle's downsampled copy.
REAL20_SHORT_SIDES = {"errnet": range(512, 513), "ragnet": range(300, 301), "multiple32": range(224, 421)}


def find_published_scores(set_name: str, result: SetResult) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields (method, scores) if `result` covers the whole dataset at the size that the papers used."""
    if result.protocol not in PUBLISHED_SCORES or PUBLISHED_IMAGE_COUNTS.get(set_name) != len(result.images):
        return
    if set_name == "real20":
        short_sides = REAL20_SHORT_SIDES[result.protocol]
        has_published_size = all(min(image.size) in short_sides for image in result.images)
    else:
        has_published_size = "short side" not in result.size
    if not has_published_size:
        return
    for method, line in PUBLISHED_SCORES[result.protocol].items():
        cell = dict(zip(PUBLISHED_IMAGE_COUNTS, line.split())).get(set_name, "-")
        if cell != "-":
            psnr, ssim = map(float, cell.split("/"))
            yield method, {"psnr": psnr, "ssim": ssim}
