"""A stand-in for the measuring process. It is apart from the tests, so as to start quickly."""

from clinfer.engine.profile.calibration.candidates import Result


def measuring(on_tiled, device, candidates, compiles_together):
    yield None
    for candidate in candidates:
        if candidate.name == "tiled":
            on_tiled()
        yield Result(1.0)
