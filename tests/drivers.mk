# The kernel tests on other OpenCL drivers. Each target installs its driver; apt needs root.
# Pass options for pytest as ARGS='-n 0 -k attention'.
KERNEL_TESTS := tests/engine/background/test_generic.py tests/schedule/test_fp32_standard.py tests/schedule/test_functions.py tests/schedule/test_matmul_kernels.py tests/schedule/test_separable_kernel.py tests/schedule/test_row_kernels.py tests/schedule/test_recurrent_kernels.py tests/schedule/test_schedule.py tests/schedule/test_decoding_kernels.py tests/schedule/test_watchdog.py tests/schedule/test_small_devices.py tests/runtime/test_shared_memory.py tests/schedule/test_narrow_arithmetic.py tests/schedule/test_own_instructions.py tests/schedule/test_tensor_core_kernels.py
KERNEL_PYTEST = $(BIN)/pytest -q -n 2 $(ARGS)
ICDS := $(abspath build/icd)
INTEL := $(abspath build/intel)
POCL7 := $(abspath build/pocl7)
UNSTABLE := $(abspath build/unstable)
ARM := $(abspath build/arm)
WINE := $(abspath build/wine)
APT_INSTALL = dpkg -s $(1) >/dev/null 2>&1 || (apt-get update && apt-get install -y --no-install-recommends $(1))
# The embedded PoCL is always listed, after the system's drivers, so it is device 0 if ours fails to load.
# $(1): a pattern in the platform's name or version, which no other driver has; $(2): the driver's library.
ON_DRIVER = mkdir -p $(ICDS)/$(1) && echo $(2) > $(ICDS)/$(1)/driver.icd && \
	export OCL_ICD_VENDORS=$(ICDS)/$(1) CLINFER_DEVICE=0 && unset OCL_ICD_FILENAMES && \
	$(BIN)/python -m tests.support.require_driver $(1)

test-kernels: $(VENV)/.dev ## Every tile of every kernel variant, on the default device
	$(KERNEL_PYTEST) -m '' $(KERNEL_TESTS) $(addprefix tests/schedule/test_,vendor_kernels.py capabilities.py)

test-gpu: $(VENV)/.dev ## The same on the GPU
	CLINFER_DEVICE=gpu $(KERNEL_PYTEST) -m '' $(KERNEL_TESTS)

test-disabled: $(VENV)/.dev ## The same without each capability in turn, and without all
	all=$$($(BIN)/python -c 'from clinfer.plan.options import CAPABILITIES; print(*CAPABILITIES)') && \
	for names in $$all "$$all"; do CLINFER_DISABLE="$$names" $(MAKE) test-gpu || exit; done

# The library alone, since pocl-opencl-icd would add a device for every program on the machine.
test-debian-pocl: $(VENV)/.dev ## The kernel tests on Debian's PoCL
	$(call APT_INSTALL,libpocl2)
	$(call ON_DRIVER,debian,libpocl.so.2) && $(KERNEL_PYTEST) $(KERNEL_TESTS)

test-intel: $(VENV)/.dev $(INTEL)/.installed ## The kernel tests on Intel's CPU runtime
	$(call ON_DRIVER,Intel,$(INTEL)/lib/libintelocl.so) && $(KERNEL_PYTEST) $(KERNEL_TESTS)

$(INTEL)/.installed: | $(VENV)/.dev
	$(BIN)/pip install -q --ignore-installed --prefix $(INTEL) intel-opencl-rt intel-cmplr-lib-rt
	touch $@

# All that a user would try on a new driver, under both storages.
define WHOLE_DRIVER
export CLINFER_CACHE_DIR=$$(mktemp -d) && trap 'rm -r $$CLINFER_CACHE_DIR' EXIT && \
$(BIN)/clinfer devices --check && $(KERNEL_PYTEST) $(KERNEL_TESTS) && $(BIN)/python -m tests.systems.builtin_models
endef

test-pocl7: $(VENV)/.dev $(POCL7)/.installed ## The self-test, kernel tests and built-in models on PoCL 7
	$(call ON_DRIVER,PoCL.7,$$(cat $(POCL7)/etc/OpenCL/vendors/pocl.icd)) && $(WHOLE_DRIVER)

$(POCL7)/.installed:
	micromamba create -q -y -p $(POCL7) -c conda-forge pocl-cpu=7
	touch $@

test-rusticl: $(VENV)/.dev $(UNSTABLE)/.ready ## The same on Mesa's Rusticl, posing as a GPU
	RUSTICL_ENABLE=llvmpipe RUSTICL_DEVICE_TYPE=gpu tests/systems/unstable.sh run $(UNSTABLE) $(MAKE) on-rusticl

on-rusticl:
	$(call ON_DRIVER,rusticl,libRusticlOpenCL.so.1) && $(WHOLE_DRIVER)

test-vendors: $(VENV)/.dev $(UNSTABLE)/.ready $(UNSTABLE)-arm64/.ready ## Compile plans for 13 GPUs of five makers, and count spills, waves and cycles
	tests/systems/unstable.sh run $(UNSTABLE) $(BIN)/python -m tests.systems.vendor_plans $(ARGS)

kernel-statistics: $(VENV)/.dev $(UNSTABLE)/.ready $(UNSTABLE)-arm64/.ready ## The same of one file, as in ARGS='mali kernel.cl'
	tests/systems/unstable.sh run $(UNSTABLE) $(BIN)/python -m tests.systems.offline_compilers $(ARGS)

$(UNSTABLE)/.ready:
	tests/systems/unstable.sh fetch $(UNSTABLE) mesa-opencl-icd mesa-drm-shim qemu-user intel-ocloc libigc2 libigdfcl2 clang-21 rocm-device-libs-21
	touch $@

$(UNSTABLE)-arm64/.ready:
	ARCHITECTURE=arm64 tests/systems/unstable.sh fetch $(@D) mesa-opencl-icd mesa-drm-shim ocl-icd-libopencl1 python3
	ln -sfn usr/lib $(@D)/lib
	touch $@

ON_ARM = tests/systems/arm.sh $(UNSTABLE)/usr/bin/qemu-aarch64 $(ARM)/root
test-arm: $(ARM)/.ready ## The README's first commands and the CPU's kernels on aarch64, under qemu-user
	$(ON_ARM) $(ARM)/venv/bin/clinfer devices
	$(ON_ARM) $(ARM)/venv/bin/clinfer run digits models/digit.npy --top 3
	$(ON_ARM) $(ARM)/venv/bin/pytest -q -p no:cacheprovider -m '' tests/systems/on_arm.py tests/schedule/test_short_vectors.py -k 'not sse' $(ARGS)

$(ARM)/.ready: pyproject.toml | $(ARM)/root/.ready $(UNSTABLE)/.ready
	$(ON_ARM) /usr/bin/python3 -m venv $(ARM)/venv
	$(ON_ARM) $(ARM)/venv/bin/pip install -q --no-compile -e '.[generate]' onnxruntime pytest
	touch $@

$(ARM)/root/.ready:
	SUITE=trixie ARCHITECTURE=arm64 tests/systems/unstable.sh fetch $(@D) python3-venv pocl-opencl-icd
	touch $@

test-cpu-loops: $(VENV)/.dev $(UNSTABLE)/.ready ## Compile the CPU's kernels for NEON and SSE, and count spills
	tests/systems/unstable.sh run $(UNSTABLE) $(BIN)/python -m tests.systems.cpu_loops $(ARGS)

# Generating needs a later tokenizers than Wine 8 can load.
test-wine: $(WINE)/.installed ## The command-line, cache and job tests on Windows's Python, under Wine
	tests/systems/wine.sh run $(WINE) -m pytest -q -p no:cacheprovider $(ARGS) \
		--ignore tests/cli/test_generate.py tests/cli tests/cache tests/files tests/tools/jobs/test_jobs.py tests/tools/jobs/test_jobs_helpers.py tests/runtime/test_workarounds.py

$(WINE)/.installed: tests/systems/wine.sh | $(VENV)/.dev
	$(call APT_INSTALL,wine wine64)
	tests/systems/wine.sh install $(WINE) $(BIN)/pip
	touch $@

# Oclgrind 21.10 cannot simulate some instructions that optimising and inlining produce.
test-oclgrind: $(VENV)/.dev ## Every portable kernel, for bounds, races and uninitialised reads
	$(call APT_INSTALL,oclgrind)
	$(call ON_DRIVER,Oclgrind,$$(find /usr/lib -name liboclgrind-rt-icd.so)) && \
	export OCLGRIND_BUILD_OPTIONS="-cl-opt-disable -DINLINE=static" && \
	OCLGRIND_DATA_RACES=1 OCLGRIND_UNINITIALIZED=1 OCLGRIND_CHECK_API=1 \
	$(KERNEL_PYTEST) -m '' tests/schedule/test_oclgrind.py
