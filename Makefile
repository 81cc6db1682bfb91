# A thin front to the CMake presets.

MODEL ?=
ARGS ?=
# OFF leaves out the CUDA backend, and so needs no nvcc.
CUDA = ON
# vulkan or cuda installs a ggml for that, and builds with it.
GPU ?=
# 1 installs Open MPI, and builds with it.
MPI ?=
# The first that the hub does not refuse is served. GPT-2 completes text, but cannot chat.
DEFAULT_MODELS := Qwen/Qwen3-0.6B HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2
# `sluice download` exits with this when the hub refuses a model.
REFUSED := 3

export SLUICE_VENV ?= $(HOME)/.cache/sluice-dev/venv
GGML := $(if $(filter cuda,$(GPU)),ggml-cuda,ggml)
export SLUICE_GGML_PREFIX ?= $(HOME)/.cache/sluice-dev/$(GGML)
# Without cached bytecode, every Python process of the tests would compile PyTorch and the SDKs again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := "$(SLUICE_VENV)/bin/pytest"
WITH_PYTHON = -DPython_EXECUTABLE="$(SLUICE_VENV)/bin/python" \
  -Dnanobind_DIR="$$("$(SLUICE_VENV)/bin/python" -m nanobind --cmake_dir)"

.PHONY: all ggml mpi serve deb wheel test test-slow test-sanitizers soak fuzz test-gpu gpu-kit test-agents test-build lint clean
.PHONY: cuda-emulator cuda-figures ggml-kit

all: $(if $(GPU),ggml) $(if $(MPI),mpi)
	@scripts/setup build $(if $(filter ON,$(CUDA)),cuda nccl)
	cmake --preset release -DSLUICE_CUDA=$(CUDA)
	cmake --build --preset release

ggml:
	$(if $(filter-out cuda vulkan,$(GPU)),$(error GPU must be cuda or vulkan, not $(GPU)))
	@scripts/setup $(GGML)

mpi:
	@scripts/setup mpi

serve: all
ifdef MODEL
	@exec build/sluice serve "$(MODEL)" $(ARGS)
else
	@refused=; for model in $(DEFAULT_MODELS); do \
	  [ -z "$$refused" ] || echo "The hub refused $$refused, so this serves $$model instead."; \
	  build/sluice download "$$model" && exec build/sluice serve "$$model" $(ARGS); \
	  status=$$?; [ $$status -eq $(REFUSED) ] || exit $$status; \
	  refused=$$model; \
	done; exit $(REFUSED)
endif

# The packages open ggml and Open MPI where those are installed, so they are built with the headers of both.
deb: ggml mpi all
	@scripts/setup deb
	cpack --config build/CPackConfig.cmake -B build/dist

# The libraries that the program needs go into the wheel, which is refused if any is too new for RHEL 9.
wheel: ggml mpi all
	@scripts/setup wheel
	rm -rf build/wheel
	"$(SLUICE_VENV)/bin/hatchling" build --target wheel --directory build/wheel
	PATH="$(SLUICE_VENV)/bin:$$PATH" auditwheel repair --plat manylinux_2_34_$$(uname -m) --only-plat \
	  --wheel-dir build/dist build/wheel/*.whl

test-build: ggml
	@scripts/setup build test mpi cuda cuda-emulator
	cmake --preset test -DSLUICE_CUDA=ON $(WITH_PYTHON)
	cmake --build --preset test
	PYTHONPATH=tests/e2e "$(SLUICE_VENV)/bin/python" -m support.templates

# The tests of equal bits are about the CPU, so a GPU is kept from them. Those of ggml name its folder themselves.
test: test-build
	ctest --preset test --parallel $$(nproc)
	SLUICE_GGML=off $(PYTEST)

# Some suites would triple the sources that `test-sanitizers` compiles, so they get their sanitizers here.
test-slow: test-build
	SLUICE_GGML=off $(PYTEST) -m slow
	@scripts/setup sanitizers
	cmake --preset address -DSLUICE_SLOW_SUITES=
	cmake --build --preset address
	ctest --preset address --parallel $$(nproc)

test-sanitizers: test-build
	@scripts/setup sanitizers
	cmake --preset address
	cmake --build --preset address
	ctest --preset address --parallel $$(nproc)
	cmake --preset thread
	cmake --build --preset thread
	build-thread/tests/base/base_test --gtest_brief=1
	build-thread/tests/engine/engine_test --gtest_brief=1

soak: test-build
	SLUICE_GGML=off SLUICE_SOAK_REQUESTS=20000 $(PYTEST) --capture=no -m '' tests/e2e/test_soak.py

fuzz: test-build
	@scripts/setup sanitizers
	cmake --preset address
	cmake --build --preset address --target fuzzers
	PYTHONPATH=tests/e2e "$(SLUICE_VENV)/bin/python" tests/fuzz/run.py $(ARGS)

cuda-emulator:
	@scripts/setup build cuda cuda-emulator
	cmake --preset test -DSLUICE_CUDA=ON
	cmake --build --preset test --target cuda_emulator sluice

cuda-figures: test-build
	PYTHONPATH=tests/e2e "$(SLUICE_VENV)/bin/python" bench/cuda_kernels.py $(ARGS)

# A folder that holds the program, small checkpoints and the checks, and needs only Python and make to run. It is for
# the CUDA backend, with the machine code that a release has, unless GPU asks for a ggml.
ifeq ($(GPU),)
gpu-kit: test-build
	cmake --preset release -DSLUICE_TESTS=ON
	cmake --build --preset release --target sluice cuda_test cuda_step
	PYTHONPATH=tests/e2e "$(SLUICE_VENV)/bin/python" tests/gpu/make_cuda_kit.py build/gpu-kit
else
gpu-kit: ggml-kit
endif

ggml-kit: test-build
	PYTHONPATH=tests/e2e "$(SLUICE_VENV)/bin/python" tests/gpu/make_kit.py build/gpu-kit

test-gpu: ggml-kit
	$(MAKE) -C build/gpu-kit test-gpu

test-agents: all
	@scripts/setup test agents
	$(PYTEST) tests/agents

lint: ggml
	@scripts/setup build test mpi cuda cuda-emulator lint
	cmake --preset test -DSLUICE_CUDA=ON $(WITH_PYTHON)
	scripts/lint

clean:
	rm -rf build build-address build-thread
