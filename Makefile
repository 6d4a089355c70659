# Short commands over CMake. docs/install.md explains them.

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
PREFIX ?= /usr/local
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

MAKEFLAGS += --no-print-directory
CONFIGURE = cmake -S . -B $(BUILD) --log-level=WARNING $(CMAKE_FLAGS)
COMPILE = cmake --build $(BUILD) -j $(JOBS)
SOURCES = $(shell find include src tests bench -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

.PHONY: all packages demo test-build test test-c test-python
.PHONY: lint lint-layout lint-c lint-python format install clean
.NOTPARALLEL:

all:
	@scripts/packages --check build
	$(CONFIGURE)
	$(COMPILE)

packages:
	@scripts/packages build

demo: packages all
	@scripts/demo $(BUILD)/isobatch $(DEMO_MODEL)

# uv is several times faster than pip, but ignores pip's settings, such as a mirror.
$(VENV)/installed: requirements-dev.txt
	@scripts/packages python
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv==0.14.0 && \
	    $(VENV)/bin/uv pip install --quiet --no-cache --python $(VENV)/bin/python -r $< || \
	    $(VENV)/bin/pip install --quiet --no-compile -r $<
	@touch $@

test-build:
	@scripts/packages build test
	$(CONFIGURE) -DISB_TESTS=ON
	$(COMPILE)

test: test-c test-python

test-c: test-build
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure

test-python: test-build $(VENV)/installed
	ISOBATCH_BUILD=$(BUILD) $(VENV)/bin/pytest -q $(PYTEST_FLAGS)

lint: lint-layout lint-c lint-python

lint-layout:
	@scripts/packages lint
	@clang-format --dry-run --Werror $(SOURCES)

lint-c:
	@scripts/packages build test lint
	$(CONFIGURE) -DISB_TESTS=ON
	@sed -n 's/^ *"file": "\(.*\.c\)".*/\1/p' $(BUILD)/compile_commands.json | sort -u | \
	    xargs -d '\n' -n 4 -P $(JOBS) clang-tidy --quiet -p $(BUILD)

lint-python: $(VENV)/installed
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy .

format: $(VENV)/installed
	@scripts/packages lint
	@clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD)
