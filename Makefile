# A thin front to the CMake presets.

MODEL ?=
ARGS ?=
DEFAULT_MODEL := Qwen/Qwen3-0.6B
FALLBACK_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# `sluice download` exits with this when the hub refuses a model.
REFUSED := 3

export SLUICE_VENV ?= $(HOME)/.cache/sluice-dev/venv
PYTEST := "$(SLUICE_VENV)/bin/pytest"

.PHONY: all serve deb wheel test test-slow test-agents test-build lint clean

all:
	@scripts/setup build
	cmake --preset release
	cmake --build --preset release

serve: all
	@model="$(or $(MODEL),$(DEFAULT_MODEL))"; \
	if [ -z "$(MODEL)" ]; then \
	  build/sluice download "$$model"; status=$$?; \
	  if [ $$status -eq $(REFUSED) ]; then \
	    echo "The hub refused $$model, so this serves $(FALLBACK_MODEL) instead."; \
	    model=$(FALLBACK_MODEL); \
	  elif [ $$status -ne 0 ]; then exit $$status; fi; \
	fi; \
	exec build/sluice serve "$$model" $(ARGS)

deb: all
	@scripts/setup deb
	cpack --config build/CPackConfig.cmake -B build/dist

# The libraries that the program needs go into the wheel, which is refused if any is too new for RHEL 9.
wheel: all
	@scripts/setup wheel
	rm -rf build/wheel
	"$(SLUICE_VENV)/bin/hatchling" build --target wheel --directory build/wheel
	PATH="$(SLUICE_VENV)/bin:$$PATH" auditwheel repair --plat manylinux_2_34_$$(uname -m) --only-plat \
	  --wheel-dir build/dist build/wheel/*.whl

test-build:
	@scripts/setup build test
	cmake --preset test
	cmake --build --preset test

test: test-build
	ctest --preset test --parallel $$(nproc)
	$(PYTEST)

test-slow: test-build
	$(PYTEST) -m slow

test-agents: all
	@scripts/setup test agents
	$(PYTEST) tests/agents

lint:
	@scripts/setup build test lint
	cmake --preset test
	scripts/lint

clean:
	rm -rf build
