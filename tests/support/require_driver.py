"""Prints the default device, and fails unless its platform's name or version holds the given word."""

import sys

from clinfer.runtime.devices import choose_device

if __name__ == "__main__":
    (word,), info = sys.argv[1:], choose_device().info
    driver = f"{info.platform}, {info.platform_version}"
    if word not in driver:
        sys.exit(f"the {word} driver did not load: the tests would run on {driver}")
    print(f"testing on {info.name}: {driver}")
