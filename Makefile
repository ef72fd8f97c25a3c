# `make run` and `make test` need only Python 3.11 or later, and the linker `ld` for the embedded PoCL.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OPTIMUM ?= build/optimum
BUILDER ?= build/builder
PROGRAMS ?= build/programs
SPEECH ?= build/speech
ZOO := $(or $(CLINFER_ZOO),build/zoo)
SLOW = $(BIN)/pytest -q -m slow $(ARGS)

run: $(VENV)/.runtime ## Classify a handwritten digit
	$(BIN)/clinfer run models/digits.onnx models/digit.npy --top 3

help: ## List the targets; pass options to one as ARGS='...'
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-20s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

test: $(VENV)/.dev ## The default suite
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.dev ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)/.dev ## All of onnx's node cases
	$(BIN)/python -m tests.checks.conformance --jobs 2 $(ARGS)

models: $(VENV)/.bench ## Whisper, DistilGPT2, DETR, PP-OCR, Silero VAD and quantised models; fetches them
	$(BIN)/python -m tests.checks.field_models $(ARGS)

optimised-models: $(VENV)/.bench ## MiniLM after ONNX Runtime's optimisers and quantisers, and Kokoro; fetches them
	$(BIN)/python -m tests.checks.optimised_models $(ARGS)

test-accuracy: $(VENV)/.bench ## Five of the reference models from each exporter; fetches them
	$(BIN)/python -m tests.checks.accuracy $(ARGS)

test-gpu-accuracy: $(VENV)/.bench ## The fp32 error on an NVIDIA GPU, beside PyTorch's
	$(BIN)/python -m tests.checks.gpu_accuracy $(ARGS)

test-expressions: $(VENV)/.dev ## Generated code for every type
	$(SLOW) tests/ops/test_on_profiles.py tests/ops/test_bfloat16.py tests/passes/test_halves.py tests/schedule/test_functions.py

test-ordering: $(VENV)/.dev ## Sorts and scatters of every type, as planned for CPUs and GPUs
	$(SLOW) tests/schedule/test_ordered_kernels.py

test-networks: $(VENV)/.dev ## Random layers
	$(SLOW) $(addprefix tests/ops/test_,sweep.py quantize.py normalization.py microsoft_attention.py)

test-pictures: $(VENV)/.dev ## Group norms, concatenations and attention of any width, as planned for CPUs and GPUs
	$(SLOW) $(addprefix tests/schedule/test_,picture_fusions.py head_widths.py tensor_attention.py)

test-graphs: $(VENV)/.dev ## Random and damaged graphs
	$(SLOW) tests/models tests/loader/test_model_mutations.py $(addprefix tests/engine/running/test_,dynamic_random.py repeats.py)

test-generic: $(VENV)/.dev ## Conformance and random graphs on generic kernels and across a swap; killed compilers
	$(BIN)/pytest -q -m '' tests/engine/background

test-ranges: $(VENV)/.dev ## Random graphs, and every operator, at many shapes
	$(SLOW) -n 2 tests/engine/planning/test_ranges.py

test-install: $(VENV)/.dev ## A wheel and a git URL, each in a fresh environment
	$(SLOW) tests/cli/test_install.py

test-memory: $(VENV)/.dev ## 10,000 runs and 200 sessions
	$(SLOW) tests/api/test_session.py

test-small-devices: $(VENV)/.dev ## Tensors beyond one allocation's limit, and a weight of 400 MB in a gigabyte
	$(SLOW) tests/schedule/test_small_devices.py

test-endings: $(VENV)/.dev ## Ctrl-C at random moments, and every memory cap
	$(SLOW) tests/cli/test_endings.py

test-serve: $(VENV)/.dev ## 10,000 mixed requests to a server, and a fuzz of its parsers
	$(SLOW) -s tests/server

test-overflow: $(VENV)/.dev ## Overflows under fp16, in every kind of kernel
	$(SLOW) tests/engine/running/test_overflow.py

test-check: $(VENV)/.dev ## The whole self-test
	$(SLOW) tests/tools/test_selftest.py

test-starts: $(VENV)/.dev ## How `clinfer bench` times a start
	$(SLOW) tests/tools/test_bench_inspect.py

test-decoders: $(VENV)/.dev ## Experts, linear attention, rings and 8-bit caches, as planned for CPUs and GPUs
	$(SLOW) tests/generation/test_states.py $(addprefix tests/ops/test_,experts.py linear_attention.py float8.py group_query_attention.py)

test-batching: $(VENV)/.dev ## Mixes of requests, and guessed tokens, on every kind of decoder, as planned for CPUs and GPUs
	$(SLOW) tests/generation/test_batching.py tests/generation/test_guessing.py

test-warm-decoder: $(VENV)/.dev ## Generating from a freshly warmed cache
	$(SLOW) tests/tools/test_decoder_commands.py

test-decoding: $(VENV)/.dev ## The kernels of language models, for every format and kind of device
	$(SLOW) -n 2 tests/schedule/test_decoding_kernels.py $(addprefix tests/generation/test_,generation.py filters.py length_switches.py)

smollm2-4bit: $(BUILDER)/.ready
	$(BUILDER)/bin/python -m benchmarks.field_files $@

decoders: $(OPTIMUM)/.ready smollm2-4bit ## SmolLM2 from optimum and in 4 bits, beside ONNX Runtime; exports them
	$(OPTIMUM)/bin/python -m tests.checks.decoders $(ARGS)

longrope: $(VENV)/.dev $(BUILDER)/.ready ## A LongRoPE model from onnxruntime-genai's builder, beside that library
	$(BUILDER)/bin/python tests/checks/longrope.py --python $(BIN)/python $(ARGS)

test-encoder-decoders: $(VENV)/.dev ## Seeded encoder-decoder and Whisper graphs, in every layout and precision
	$(SLOW) tests/generation/test_encoder_decoder.py tests/tasks/test_transcription.py

encoder-decoders: $(SPEECH)/.ready ## flan-t5-small, BART and Marian beside transformers; exports them
	$(SPEECH)/bin/python -m tests.checks.encoder_decoders $(ARGS)

transcription: $(SPEECH)/.ready ## whisper-tiny on clips, ten minutes of speech and noise; exports it
	$(SPEECH)/bin/python -m tests.checks.transcription $(ARGS)

current-decoders: $(VENV)/.dev $(BUILDER)/.ready ## Tiny Qwen3, Gemma, LFM2, Qwen3.5 and gpt-oss models from that builder, likewise
	$(BUILDER)/bin/python tests/checks/current_decoders.py --python $(BIN)/python $(ARGS)

experts: $(VENV)/.dev ## A mixture of experts beside a dense decoder
	$(BIN)/python -m benchmarks.experts $(ARGS)

diffusion: $(PROGRAMS)/.ready ## A tiny Stable Diffusion from optimum under `clinfer exec`, beside ONNX Runtime; makes it
	$(PROGRAMS)/bin/pip install -q diffusers
	$(PROGRAMS)/bin/python -m tests.checks.diffusion

half-translation: $(PROGRAMS)/.ready ## flan-t5-small under fp16, beside ONNX Runtime; exports it
	$(PROGRAMS)/bin/python -m tests.checks.half_translation

programs: $(PROGRAMS)/.ready ## RapidOCR, Piper, fastembed and optimum under `clinfer exec`, beside ONNX Runtime
	$(PROGRAMS)/bin/python -m compileall -q clinfer  # as an install would
	$(PROGRAMS)/bin/python -m benchmarks.programs $(ARGS)

include tests/drivers.mk

bench: $(VENV)/.bench ## Fixed shapes beside ONNX Runtime and OpenVINO, and beside PyTorch on an NVIDIA GPU
	$(BIN)/python -m benchmarks.cpu $(ARGS)
	if $(BIN)/clinfer devices | grep -q NVIDIA; then $(BIN)/python -m benchmarks.gpu --portable $(ARGS); fi

bench-shapes: $(VENV)/.bench $(OPTIMUM)/.ready ## Programs whose shapes change, beside ONNX Runtime
	$(OPTIMUM)/bin/python -m benchmarks.field_files smollm2-optimum
	$(BIN)/python -m benchmarks.shapes $(ARGS)

bench-decoders: $(OPTIMUM)/.ready smollm2-4bit ## Prompt and decoding rates of SmolLM2, beside ONNX Runtime
	$(OPTIMUM)/bin/python -m benchmarks.decoders $(ARGS)

bench-decoders-gpu: $(VENV)/.bench ## Seeded Llamas on an NVIDIA GPU, beside PyTorch
	$(BIN)/python -m benchmarks.decoders_gpu $(ARGS)

bench-portable: $(VENV)/.bench ## The portable kernels beside llama.cpp on Vulkan and ONNX Runtime on WebGPU; needs llama-bench
	$(BIN)/pip install -q gguf onnxruntime-ep-webgpu
	$(BIN)/python -m benchmarks.portable_rivals $(ARGS)

bench-transcription: $(SPEECH)/.ready ## `transcribe` beside faster-whisper and whisper.cpp
	$(SPEECH)/bin/python -m benchmarks.transcription $(ARGS)

bench-quantised: $(VENV)/.bench ## ResNet-50 in 8 bits, beside its fp16 self or ONNX Runtime
	$(BIN)/python -m benchmarks.quantised $(ARGS)

bench-operators: $(VENV)/.bench ## TopK, scatters and NonMaxSuppression, beside ONNX Runtime
	$(BIN)/python -m benchmarks.slow_operators $(ARGS)

# The comparison reaches into tinygrad's OpenCL runtime, which is no stable interface.
bench-first-answer: $(VENV)/.bench ## New models' first answers, stalls, and when final kernels take over
	$(BIN)/python -m benchmarks.first_answer $(ARGS)

bench-startup: $(VENV)/.bench ## Warm and cold starts, and the power modes
	$(BIN)/pip install -q 'tinygrad==0.14.*'
	$(BIN)/python -m benchmarks.startup $(ARGS)

bench-memory: $(VENV)/.dev ## Peak memory of cold and warm starts of 2.6 GB models
	$(BIN)/python -m benchmarks.peak_memory $(ARGS)

bench-scaling: $(VENV)/.dev ## How time and memory grow with the work
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench-tuning: $(VENV)/.bench ## Storage, method and the gains of `clinfer tune`
	$(BIN)/python -m benchmarks.tuning $(ARGS)

bench-embed: $(PROGRAMS)/.ready ## `clinfer embed` beside fastembed
	$(PROGRAMS)/bin/python -m benchmarks.embed $(ARGS)

bench-serving: $(OPTIMUM)/.ready smollm2-4bit ## Streams, second turns and embeddings over HTTP; beside llama-server, if it is on the PATH
	$(OPTIMUM)/bin/pip install -q -e '.[serve,hub]'
	$(OPTIMUM)/bin/python -m benchmarks.serving $(ARGS)

bench-streams: $(VENV)/.bench smollm2-4bit ## The engine's total rate over many streams, without HTTP
	$(BIN)/python -m benchmarks.streams $(or $(ARGS),$(ZOO)/smollm2-4bit)

bench-speculation: $(OPTIMUM)/.ready ## Replies with and without guessed tokens
	$(OPTIMUM)/bin/python -m benchmarks.field_files smollm2-optimum
	$(OPTIMUM)/bin/python -m benchmarks.speculation $(ZOO)/smollm2-optimum $(ARGS)

bench-tables: $(VENV)/.dev ## A forest on tables of up to a million rows
	$(BIN)/python -m benchmarks.tables $(ARGS)

bench-job: $(VENV)/.runtime ## Folder jobs
	$(BIN)/python -m benchmarks.folder_job $(ARGS)

operator-table: $(VENV)/.dev ## Rewrite the table in docs/operators.md
	$(BIN)/python -m generators.operator_table

variant-table: $(VENV)/.dev ## Rewrite the table in docs/kernels.md
	$(BIN)/python -m generators.variant_table

.PHONY: $(shell awk -F: '/^[a-z0-9-]+:/ {print $$1}' $(MAKEFILE_LIST))

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install -q -e '.[bench]'
	touch $@

# Each exporter has an environment of its own, since optimum needs transformers 4 and the builder 5.
$(OPTIMUM)/.ready: pyproject.toml
	$(PYTHON) -m venv $(OPTIMUM)
	$(OPTIMUM)/bin/pip install -q -e '.[generate]' gguf onnxruntime-genai optimum-onnx torch
	touch $@

$(BUILDER)/.ready:
	$(PYTHON) -m venv $(BUILDER)
	$(BUILDER)/bin/pip install -q onnxruntime-genai onnx-ir torch transformers
	touch $@

$(SPEECH)/.ready: pyproject.toml
	$(PYTHON) -m venv $(SPEECH)
	$(SPEECH)/bin/pip install -q -e '.[generate]' faster-whisper 'optimum-onnx[onnxruntime]' piper-tts pywhispercpp torch
	touch $@

$(PROGRAMS)/.ready: pyproject.toml
	$(PYTHON) -m venv $(PROGRAMS)
	$(PROGRAMS)/bin/pip install -q -e . rapidocr-onnxruntime piper-tts fastembed 'optimum-onnx[onnxruntime]' torch
	touch $@
