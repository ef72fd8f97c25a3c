"""Choosing and listing devices, and the driver's failures, with fakes at the pyopencl boundary."""

import json
import sys
from functools import cache
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from onnx import load, save

from clinfer.runtime import devices
from clinfer.runtime.drivers.loop_limit import TRIPS, trips_completed
from clinfer.runtime.drivers.private_calls import RefusedError
from tests.support.commands import DIGIT, DIGITS, assert_refused, clinfer, save_model, succeed

GPU, CPU = cl.device_type.GPU, cl.device_type.CPU


def driver_error(code, routine="clFake"):
    return cl.RuntimeError(cl._cl._ErrorRecord(routine=routine, code=code, msg=""))


def fake_device(name, kind, **changes):
    facts = {
        "name": name,
        "type": kind,
        "vendor": "Acme",
        "version": "OpenCL 1.2",
        "driver_version": "1.0",
        "profile": "FULL_PROFILE",
        "extensions": "cl_khr_fp16",
        "available": True,
        "compiler_available": True,
        "image_support": True,
        "image2d_max_width": 4096,
        "image2d_max_height": 2048,
        "image_max_buffer_size": 1 << 16,
        "max_read_image_args": 8,
        "max_compute_units": 4 if kind == GPU else 64,
        "native_vector_width_float": 4,
        "max_work_group_size": 256,
        "max_work_item_sizes": [128, 128, 64],
        "local_mem_size": 32 << 10,
        "global_mem_size": 4 << 30,
        "max_mem_alloc_size": 1 << 30,
        "max_parameter_size": 1024,
        "single_fp_config": 0,
        "host_unified_memory": kind == CPU,
    }
    return SimpleNamespace(**facts | changes)


@pytest.fixture
def install(monkeypatch):
    """Replaces the machine's drivers with one platform for each device. An error stands for a broken one."""

    def platform(handle):
        def get_devices():
            if isinstance(handle, Exception):
                raise handle
            return [handle]

        handle.platform = SimpleNamespace(name="Acme CL", version="OpenCL 1.2", get_devices=get_devices)
        return handle.platform

    def context(handles):
        if getattr(handles[0], "is_broken", False):
            raise driver_error(cl.status_code.OUT_OF_RESOURCES)
        return handles[0]

    def build_program(handle, *_):
        if getattr(handle, "lacks_library", False):
            raise RefusedError("cannot find libclc")

    def install(*handles):
        def get_platforms():
            if not handles:
                raise driver_error(cl.status_code.PLATFORM_NOT_FOUND_KHR)
            return [platform(handle) for handle in handles]

        monkeypatch.setattr(cl, "get_platforms", get_platforms)
        monkeypatch.setattr(cl, "Context", context)
        monkeypatch.setattr(devices, "build_program", build_program)
        monkeypatch.setattr(devices.drivers, "is_noted", lambda _: False)
        # A cache of its own, so that the real devices and their contexts outlast the test.
        monkeypatch.setattr(devices, "all_devices", cache(unwrapped))

    unwrapped = devices.all_devices.__wrapped__
    monkeypatch.delenv("CLINFER_DEVICE", raising=False)
    return install


def test_the_best_gpu_wins_whatever_the_order(install):
    handles = [
        fake_device("processor", CPU),
        fake_device("integrated", GPU, host_unified_memory=True, max_compute_units=96),
        fake_device("discrete", GPU),
    ]
    for order in permutations(handles):
        install(*order)
        assert devices.choose_device().info.name == "discrete"
    for order in permutations(handles[:2]):
        install(*order)
        assert devices.choose_device().info.name == "integrated"


def test_a_device_is_chosen_by_number_kind_name_or_environment(install, monkeypatch):
    install(fake_device("Some Processor", CPU), fake_device("Some Card 9", GPU))
    choices = [0, "0", "CPU", "processor", 1, "gpu", "card 9", "some"]
    assert [devices.choose_device(wanted).index for wanted in choices] == [0] * 4 + [1] * 4
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    assert (devices.choose_device().index, devices.choose_device("gpu").index) == (0, 1)
    assert_refused(clinfer("run", DIGITS, DIGIT, "--device", 2), "0: Some Processor (cpu); 1: Some Card 9")
    assert_refused(clinfer("run", DIGITS, DIGIT, "--device", "0,1"), "folder job")


@pytest.mark.parametrize(
    "fault",
    [
        {"is_broken": True},
        {"compiler_available": False},
        {"lacks_library": True},
        {"version": "OpenCL 1.1 Mesa"},
    ],
)
def test_a_broken_gpu_gives_way_with_a_warning_unless_it_was_asked_for(fault, install):
    install(fake_device("card", GPU, **fault), fake_device("processor", CPU))
    with pytest.warns(UserWarning, match="using processor, because .*card"):
        assert devices.choose_device().index == 1
    assert_refused(clinfer("run", DIGITS, DIGIT, "--device", "gpu"), "card", status=3)


def test_a_sound_driver_completes_a_long_loop():
    device = devices.choose_device()
    assert trips_completed(device.context, device.info.quirks.build_options) == TRIPS


def test_a_driver_that_cuts_loops_short_is_refused(install, monkeypatch):
    install(fake_device("llvmpipe (LLVM 15.0.6, 256 bits)", CPU))
    monkeypatch.setattr(devices, "trips_completed", lambda *_: 65_535)
    assert_refused(clinfer("run", DIGITS, DIGIT), "ends loops after 65,535 trips", "update Mesa", status=3)


def test_a_card_that_rocm_names_by_its_chip_answers_to_radeon(install):
    install(fake_device("Arc", GPU), fake_device("gfx1100", GPU, vendor="Advanced Micro Devices, Inc."))
    assert devices.choose_device("Radeon").index == 1
    assert devices.choose_device("gfx").info.instructions == ("wmma", "sudot4", "amd_shuffle", "half_sums")


def test_intels_execution_units_are_not_taken_for_cores(install):
    install(fake_device("Iris Xe", GPU, vendor="Intel(R) Corporation", max_compute_units=96))
    assert devices.choose_device().info.cores == 6


def test_a_broken_platform_hides_no_other(install):
    install(driver_error(cl.status_code.OUT_OF_HOST_MEMORY), fake_device("processor", CPU))
    with pytest.warns(UserWarning, match="skipping the OpenCL platform"):
        assert devices.choose_device().info.name == "processor"


@pytest.mark.parametrize("arguments", [["run", DIGITS, DIGIT], ["devices"], ["devices", "--check"]])
def test_with_no_device_the_error_says_what_to_install(arguments, install):
    for platforms in ([], [driver_error(cl.status_code.DEVICE_NOT_FOUND)]):
        install(*platforms)
        assert_refused(clinfer(*arguments), "no OpenCL device", devices.install_advice(), status=3)


@pytest.mark.parametrize(
    ("system", "words"), [("linux", "pocl-opencl-icd"), ("darwin", "conda-forge"), ("win32", "Intel")]
)
def test_the_advice_suits_the_system(system, words, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    assert words in devices.install_advice()


def test_a_missing_driver_folder_is_named_as_the_cause(install, monkeypatch, tmp_path):
    install()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "gone"))
    assert_refused(clinfer("devices"), "OCL_ICD_VENDORS", "gone", status=3)


def test_images_asked_of_a_device_without_them(install):
    install(fake_device("plain", GPU, image_support=False))
    assert_refused(clinfer("run", DIGITS, DIGIT, "--mem", "image"), "plain has no images", "--mem buffer")


def test_the_list_shows_limits_and_the_default(install):
    install(fake_device("processor\x1b[2J", CPU, image_support=False), fake_device("card", GPU))
    out = succeed("devices").out
    for text in (r"0: processor\x1b[2J (cpu)", "1: card (gpu, default)", "4096x2048", "up to 128", "4.0 GiB"):
        assert text in out
    report = json.loads(succeed("devices", "--json").out)
    assert report["version"] == 1 and report["default"] == 1
    found = [(d["default"], d["image_width"], d["max_allocation"]) for d in report["devices"]]
    assert found == [(False, 0, 1 << 30), (True, 4096, 1 << 30)]


def test_a_driver_failure_exits_3_and_names_the_layer(tmp_path, monkeypatch):
    matrix = (np.float32, [4, 4])
    nodes = [("Softmax", ["x"], "shares"), ("CumSum", ["shares", "axis"], "y")]
    model = load(save_model(tmp_path / "m.onnx", nodes, {"x": matrix}, {"y": matrix}, axis=np.int64(0)))
    model.graph.node[0].name, model.graph.node[1].name = "innocent", "culprit"
    save(model, tmp_path / "m.onnx")
    enqueue = cl.enqueue_nd_range_kernel

    def fail_in_prefix(queue, kernel, *sizes):
        if kernel.function_name.startswith("prefix"):
            raise driver_error(cl.status_code.OUT_OF_RESOURCES)
        return enqueue(queue, kernel, *sizes)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", fail_in_prefix)
    (tmp_path / "out.npy").write_bytes(b"earlier")
    result = clinfer("run", tmp_path / "m.onnx", "-o", tmp_path / "out.npy")
    assert_refused(result, "layer 'culprit'", "OUT_OF_RESOURCES", status=3)
    assert (tmp_path / "out.npy").read_bytes() == b"earlier"
