"""Mesa names chips otherwise than their makers' drivers do."""

from dataclasses import replace

import pytest

from tests.support.mesa_devices import MESA_DEVICES


def test_each_gets_its_family():
    families = {name: info.traits.name for name, info in MESA_DEVICES.items()}
    assert families == {"mali": "mali", "adreno": "adreno", "m1": "apple", "780m": "rdna"}


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("AMD Custom GPU 0405 (radeonsi, vangogh, ACO)", "rdna"),
        ("AMD Radeon Graphics (radeonsi, raphael_mendocino, ACO)", "rdna"),
        ("AMD Radeon 890M Graphics (radeonsi, strix1, ACO)", "rdna"),
        ("AMD Radeon RX 6600 (radeonsi, navi23, ACO)", "rdna"),
        ("AMD Radeon Graphics (radeonsi, renoir, ACO)", "amd"),
        ("ROG Strix Radeon RX 580 (radeonsi, polaris10, ACO)", "amd"),
    ],
)
def test_radeons_are_told_apart_by_code_name(name, family):
    assert replace(MESA_DEVICES["780m"], name=name).traits.name == family
