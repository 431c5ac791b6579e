"""Downloads and caches weights from the Hugging Face hub or from their publisher's server."""

import os
import sys
import zipfile
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from ..utils.errors import AdanecError
from ..utils.files import PARTIAL_SUFFIX, hash_file

HUB_FILE = "model.safetensors"
# A repository's main branch can change. Other repositories are pinned once a model file has their SHA-256.
HUB_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "timm/convnext_atto.d2_in1k": "435c0a8d02d5b872e90c8cde36887465982cb399",
}
OFFLINE_HELP = (
    "To work offline, run `adanec import MODEL -o whole.safetensors` (MODEL may be `starter`) where there is "
    "a connection, and use that file. For training, set the downloaded file in the option `priors`."
)


@dataclass(frozen=True)
class HubFile:
    """A reference to the weights file of a Hugging Face repository."""

    repository: str
    sha256: str


def fetch_hub_weights(repository: str, sha256: str | None = None) -> tuple[Path, HubFile]:
    """Returns the local path of the weights of `repository`, and a reference to them.

    They are downloaded only if they are not cached, or if the cached file does not match `sha256`.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    revision = HUB_REVISIONS.get(repository)
    try:
        cached_path = try_to_load_from_cache(repository, HUB_FILE, revision=revision)
        is_corrupt = False
        if isinstance(cached_path, str):
            digest = hash_file(Path(cached_path))
            if sha256 in (None, digest):
                return Path(cached_path), HubFile(repository, digest)
            is_corrupt = True
        path = Path(hf_hub_download(repository, HUB_FILE, revision=revision, force_download=is_corrupt))
    except Exception as error:
        # The exception types depend on the HTTP library of the installed huggingface_hub version.
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        url = f"{constants.ENDPOINT}/{repository}"
        raise AdanecError(f"The prior at {url} could not be downloaded ({reason}). {OFFLINE_HELP}") from None
    digest = hash_file(path)
    if sha256 not in (None, digest):
        raise AdanecError(
            f"{repository} no longer holds the weights that this model was trained with (SHA-256 {sha256})."
        )
    return path, HubFile(repository, digest)


@dataclass(frozen=True)
class Download:
    """A checkpoint on its publisher's server, or with the same file name under the URL in ADANEC_MIRROR.

    Attributes:
        url: The publisher's URL.
        terms: A description with the size and the license, printed before downloading.
        sha256: The file's SHA-256 or a prefix of it, if known.
    """

    url: str
    terms: str
    sha256: str | None = None

    def fetch_file(self) -> Path:
        """Returns the file's path in the `torch.hub` cache, downloading it if it is missing."""
        from torch import hub

        file_name = self.url.rpartition("/")[2]
        path = Path(hub.get_dir(), "checkpoints", file_name)
        if path.is_file():
            return path
        mirror = os.environ.get("ADANEC_MIRROR")
        url = f"{mirror.rstrip('/')}/{file_name}" if mirror else self.url
        hash_note = (
            f"Its SHA-256 must start with {self.sha256}." if self.sha256 else "No hash of it is known."
        )
        print(f"Downloading {url} to {path}: {self.terms} {hash_note}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_name(f".{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
        try:
            hub.download_url_to_file(url, str(partial_path), self.sha256)
            if not (self.sha256 or zipfile.is_zipfile(partial_path)):
                raise OSError("it is truncated, or is not a checkpoint")
            return partial_path.replace(path)
        except (OSError, RuntimeError, HTTPException) as error:
            raise AdanecError(
                f"{url} could not be downloaded ({error}). Download it manually, and pass its path."
            ) from None
        finally:
            partial_path.unlink(missing_ok=True)
