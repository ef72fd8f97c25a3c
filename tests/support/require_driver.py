"""Prints the default device, and fails unless its platform's name or version matches the given pattern."""

import re
import sys

from clinfer.runtime.devices import choose_device

if __name__ == "__main__":
    (word,), info = sys.argv[1:], choose_device().info
    driver = f"{info.platform}, {info.platform_version}"
    if not re.search(word, driver):
        sys.exit(f"the {word} driver did not load: the tests would run on {driver}")
    print(f"testing on {info.name}: {driver}")
