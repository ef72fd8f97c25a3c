"""Leaves the embedded PoCL out on musl, where it has no wheel. No environment marker tells the C library."""

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import platform_tags


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        wanted = self.config["dependencies"]
        if any(tag.startswith("musllinux") for tag in platform_tags()):
            wanted = [name for name in wanted if not name.startswith("pocl-binary-distribution")]
        metadata["dependencies"] = wanted
