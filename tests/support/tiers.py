"""Decides when final kernels take over, which is otherwise up to the clock."""

import random
from contextlib import contextmanager
from dataclasses import replace

import pytest

from clinfer.engine.background.upgrades import Upgrades
from clinfer.engine.model import Model
from clinfer.engine.planning.plan_cache import PlanCache
from clinfer.engine.planning.tiers import Tiers
from clinfer.engine.profile import failed_kernels
from tests.support.kernels import PROFILES

MODES = ("generic", "generic-gpu", "swapped")


def swap(model):
    """Within `held_back`: compiles here and now what its runs have asked for, and lets that take over."""
    upgrades = model.supplier.upgrades
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upgrades, "has_kernels", lambda kernels: model.engine.programs.prepare(kernels) or True)
        assert not upgrades.step()


@contextmanager
def held_back(mode="generic", seed=0):
    """Sessions stay on generic kernels until `swap`, or if `swapped`, until a random run.

    Under `generic-gpu` they plan for a GPU, whatever device runs them.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLINFER_BACKGROUND", "1")
        patch.setattr(Upgrades, "_start", lambda _: None)
        patch.setattr(Upgrades, "stop", lambda upgrades, waits=True: upgrades._waiting.clear())
        patch.setattr(Tiers, "_looks_for_final", lambda _: False)
        patch.setattr(PlanCache, "load", lambda *_: None)
        if mode == "generic-gpu":
            patch.setattr(
                failed_kernels, "with_failed_kernels", lambda _, x: replace(x, **PROFILES["desktop"])
            )
        if mode == "swapped":
            rng, run = random.Random(seed), Model.run

            def run_and_perhaps_swap(model, *arguments, **keywords):
                outputs = run(model, *arguments, **keywords)
                if rng.random() < 0.5:
                    swap(model)
                return outputs

            patch.setattr(Model, "run", run_and_perhaps_swap)
        yield
