"""What the manifest and the report record about one processed file."""

from dataclasses import dataclass, field


@dataclass
class ImageSummary:
    """The result for one file. The first three fields describe its main picture."""

    # Height and width.
    size: list[int] = field(default_factory=list)
    # Domain name -> routing weight.
    weights: dict[str, float] = field(default_factory=dict)
    # The root mean square of the residual, as a fraction of the full range.
    found: float = 0
    # True if every picture in the file was classified as reflection-free.
    clear: bool = True
    # Descriptions of what could not be preserved.
    dropped: list[str] = field(default_factory=list)
    # Descriptions of the attachments that were copied with their reflections.
    uncleaned: list[str] = field(default_factory=list)
