"""A small model with a known answer, and ways to start it on a cache of its own."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import clinfer
from clinfer.engine.model import Model
from clinfer.resources import resource_folder
from tests.support.commands import command

WIDTH = 24


def weights_for(seed, width=WIDTH):
    return np.random.default_rng(seed).standard_normal((width, width), np.float32)


def model_of(weights):
    """relu(x @ weights), for any batch size."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", len(weights)]) for name in "xy")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Relu", ["p"], ["y"])]
    graph = helper.make_graph(nodes, "dense", [x], [y], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@dataclass
class Start:
    output: np.ndarray
    compiled: int
    planned: bool


class Site:
    """A folder with a model, an input and a cache."""

    def __init__(self, folder, width=WIDTH, external=False):
        self.folder, self.external = folder, external
        self.model, self.input, self.cache = folder / "model.onnx", folder / "x.npy", folder / "cache"
        folder.mkdir(exist_ok=True)
        self.save(weights_for(0, width))
        self.x = np.random.default_rng(1).standard_normal((2, width), np.float32)
        np.save(self.input, self.x)

    def save(self, weights):
        self.weights = weights
        (self.folder / "w.data").unlink(missing_ok=True)
        onnx.save(model_of(weights), self.model, save_as_external_data=self.external, location="w.data")

    def session(self, **options):
        return Model(self.model, **{"cache_dir": self.cache, **options})

    def check(self, output, x=None, tolerance=1e-4):
        x = self.x if x is None else x
        expected = np.maximum(x.astype(np.float64) @ self.weights, 0)
        assert np.abs(output - expected).max() < tolerance * expected.max()

    def start(self, x=None, **options):
        """Open a session, run it once and check the answer."""
        with self.session(**options) as session:
            schedule, calls = session.engine.schedule_optimised, []
            session.engine.schedule_optimised = lambda *arguments: (
                calls.append(arguments) or schedule(*arguments)
            )
            (output,) = session.run(None, {"x": self.x if x is None else x})
        self.check(output, x, 1e-2 if options.get("precision") == "fp16" else 1e-4)
        return Start(output, session.report()["programs_compiled"], bool(calls))

    def files(self, kind="*"):
        return sorted(path for path in self.cache.glob(f"entries-v1/{kind}/*") if path.is_file())

    def launch(self, *arguments, prelude="", env=None, **popen):
        """The command line, in a process of its own."""
        env = {**os.environ, "CLINFER_CACHE_DIR": str(self.cache), **(env or {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            command(*arguments, prelude=prelude), env=env, cwd=self.folder, **pipes, **popen
        )

    def command(self, *arguments, **how):
        process = self.launch(*arguments, **how)
        out, err = process.communicate(timeout=300)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, *flags, **how):
        """`clinfer run`, with its answer checked. Returns the report, with the output and the messages."""
        result = self.folder / "y.npy"
        result.unlink(missing_ok=True)
        done = self.command("run", self.model, self.input, "-o", result, "--json", *flags, **how)
        assert done.returncode == 0, done.stderr
        self.check(np.load(result))
        return {**json.loads(done.stdout), "output": np.load(result), "stderr": done.stderr}


@functools.cache
def _template():
    scratch = tempfile.TemporaryDirectory()
    Site(Path(scratch.name)).start()
    return scratch


def warm_site(folder, **how):
    """A site whose cache already holds the model's binaries."""
    site = Site(folder, **how)
    shutil.copytree(Path(_template().name) / "cache", site.cache)
    site.start()
    return site


def copy_of_clinfer(folder):
    """The environment in which a process runs a copy of the package, which a test may then edit."""
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(clinfer.__file__).parent, folder / "clinfer", ignore=skip)
    shutil.copytree(resource_folder("cl"), folder / "clinfer" / "cl", dirs_exist_ok=True)
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1"}


def rewrite_in_place(path, content):
    """Leaves the name, the size and the modification time as they were."""
    before = path.stat()
    assert len(content) == before.st_size and content != path.read_bytes()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
