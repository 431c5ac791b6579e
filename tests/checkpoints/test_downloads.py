"""Downloads from the Hugging Face hub."""

from adanec_plugin.checkpoints.downloads import fetch_hub_weights


def test_the_starters_prior_is_requested_at_its_pinned_revision(tmp_path, monkeypatch):
    revisions = []
    (tmp_path / "weights").touch()

    def record_download(repository, file_name, revision, **_):
        revisions.append(revision)
        return tmp_path / "weights"

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", record_download)
    fetch_hub_weights("facebook/dinov2-small")
    assert revisions == ["ed25f3a31f01632728cabb09d1542f84ab7b0056"]
