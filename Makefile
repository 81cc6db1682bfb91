# A thin front to the CMake presets.

MODEL ?=
ARGS ?=
# The first that the hub does not refuse is served. GPT-2 completes text, but cannot chat.
DEFAULT_MODELS := Qwen/Qwen3-0.6B HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2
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
