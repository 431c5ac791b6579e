"""The boxes of the ISO base media file format, which AVIF, HEIC and MP4 files consist of."""

import struct
from collections.abc import Iterator

BOX_HEADER_BYTES = 8
# A full box starts with one byte of version and three of flags.
FULL_BOX_BYTES = 4


def iterate_boxes(data: bytes | memoryview) -> Iterator[tuple[bytes, memoryview, int]]:
    """Yields the type, the body and the end offset of consecutive boxes, until one is invalid."""
    view = memoryview(data)
    offset = 0
    while offset + BOX_HEADER_BYTES <= len(view):
        size, box_type = struct.unpack_from(">I4s", view, offset)
        body_offset = offset + BOX_HEADER_BYTES
        if size == 1:
            size = int.from_bytes(view[body_offset : body_offset + 8])
            body_offset += 8
        end = offset + size if size else len(view)
        if not body_offset <= end <= len(view):
            return
        yield box_type, view[body_offset:end], end
        offset = end


def find_box(data: bytes | memoryview, box_type: bytes) -> memoryview:
    """Returns the body of the first box of `box_type`, or raises ValueError."""
    for other_type, body, _ in iterate_boxes(data):
        if other_type == box_type:
            return body
    raise ValueError(f"it is truncated or damaged, as it has no {box_type.decode()} box")


def read_property_indices(ipma: memoryview, item_id: int) -> list[int]:
    """Returns the one-based indices of the properties that the body of an `ipma` box gives to `item_id`."""
    id_size = 4 if ipma[0] else 2
    index_size = 2 if ipma[3] & 1 else 1
    # The highest bit of an index marks the property as essential.
    index_mask = (1 << 8 * index_size - 1) - 1
    offset = FULL_BOX_BYTES + 4
    while offset + id_size < len(ipma):
        start = offset + id_size + 1
        end = start + ipma[start - 1] * index_size
        if int.from_bytes(ipma[offset : offset + id_size]) == item_id:
            return [
                int.from_bytes(ipma[position : position + index_size]) & index_mask
                for position in range(start, end, index_size)
            ]
        offset = end
    return []


def read_primary_properties(data: bytes) -> dict[bytes, bytes]:
    """Returns type -> body, for the properties of the primary image of an AVIF or HEIC file."""
    meta = find_box(data, b"meta")[FULL_BOX_BYTES:]
    primary_id = int.from_bytes(find_box(meta, b"pitm")[FULL_BOX_BYTES:])
    iprp = find_box(meta, b"iprp")
    indices = set(read_property_indices(find_box(iprp, b"ipma"), primary_id))
    properties = enumerate(iterate_boxes(find_box(iprp, b"ipco")), 1)
    return {box_type: bytes(body) for index, (box_type, body, _) in properties if index in indices}
