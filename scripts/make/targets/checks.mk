# The checks. Each installs what it lacks, then builds in a make of its own, which sees the new packages.

VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/vltune/venv
JOBS ?= $(shell nproc)
SUBMAKE = $(MAKE) --no-print-directory -j$(JOBS)
PYTEST = $(VENV)/bin/pytest -n $(JOBS) --dist loadfile
TESTS ?= tests

.PHONY: test test-packages test-sanitized lint lint-c lint-scripts format

test-packages:
	@scripts/setup.sh build test package
	-@scripts/setup.sh browser
	@scripts/setup.sh python $(VENV)

test: test-packages
	@$(SUBMAKE) test-programs fuzzers
	VLTUNE_BUILD=$(BUILD) $(PYTEST) $(TESTS)

test-sanitized: test-packages
	@$(SUBMAKE) test-programs BUILD=$(BUILD)/asan CUDA=0 CFLAGS='-O1 -g1' SANITIZE=address,undefined
	VLTUNE_BUILD=$(BUILD)/asan $(PYTEST) -m 'not reference and not gpu' $(TESTS)

C_FILES = $(call sources,shared prep train kernels tests,c)
FORMATTED = $(C_FILES) $(foreach suffix,h cc cu cuh,$(call sources,shared prep train kernels tests,$(suffix)))

lint: test-packages
	@scripts/setup.sh lint
	@$(SUBMAKE) lint-scripts lint-c

lint-scripts:
	$(VENV)/bin/ruff check scripts tests
	$(VENV)/bin/ruff format --check scripts tests
	$(VENV)/bin/mypy --config-file scripts/mypy.ini --cache-dir $(BUILD)/mypy scripts
	shellcheck .ci/run $(call sources,scripts tests,sh)

lint-c: $(patsubst %,$(BUILD)/tidy/%.passed,$(C_FILES))
	@clang-format --dry-run -Werror $(FORMATTED)

# A fifth of the analyzer's usual effort for each function, which is what CI has time for.
ANALYZER_EFFORT := -Xclang -analyzer-config -Xclang max-nodes=45000

$(BUILD)/tidy/%.passed: % .clang-tidy $(call sources,shared prep train kernels tests,h) | $(PROTO_HEADERS)
	$(call say,TIDY) clang-tidy --quiet $< -- -std=c17 $(DEFINES) $(INCLUDES) $(TIDY_INCLUDES) $(ANALYZER_EFFORT) \
		2>/dev/null && touch $@

format:
	clang-format -i $(FORMATTED)
	$(VENV)/bin/ruff format scripts tests

.PHONY: coverage
coverage: test-packages
	@$(SUBMAKE) test-programs BUILD=$(BUILD)/coverage CUDA=0 CFLAGS='-O1 --coverage' LDFLAGS=--coverage
	@find $(BUILD)/coverage -name '*.gcda' -delete
	VLTUNE_BUILD=$(BUILD)/coverage $(PYTEST) --ignore tests/fuzz --ignore tests/end_to_end/test_install.py $(TESTS)
	$(VENV)/bin/gcovr --filter '(shared|prep|train|kernels)/' --gcov-ignore-parse-errors all \
		--txt $(BUILD)/coverage/lines.txt --print-summary $(BUILD)/coverage/objects

.PHONY: flag-reference

flag-reference: all
	$(BUILD)/bin/vltune-train --flag-reference > docs/flags.md
