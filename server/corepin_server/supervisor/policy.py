"""Which versions to load and unload next. Pure functions over what the repository holds and what is serving."""

from __future__ import annotations

from collections.abc import Mapping

from corepin_server.repository import ModelEntry, ModelVersion

Fingerprints = Mapping[int, str]
"""By version."""


def to_load(entry: ModelEntry | None, serving: Fingerprints, failed: Fingerprints) -> list[ModelVersion]:
    """A version that failed is tried again only once its files change."""
    wanted = entry.versions if entry else ()
    return [each for each in wanted if each.fingerprint not in (serving.get(each.version), failed.get(each.version))]


def to_unload(entry: ModelEntry | None, serving: Fingerprints) -> list[int]:
    """A version leaves only when what replaces it works, or when the whole model was removed."""
    if entry is None:
        return list(serving)
    wanted = {each.version for each in entry.versions}
    if not wanted & serving.keys():
        return []
    waiting_for_successor = set() if wanted <= serving.keys() else {each.version for each in entry.older}
    return [version for version in serving if version not in wanted | waiting_for_successor]
