# The demo, the example and the benchmarks. docs/performance.md explains BENCH.

.PHONY: demo example example-setup example-data example-check bench bench-prep bench-train bench-generate bench-attention

demo:
	@scripts/setup.sh build
	@$(SUBMAKE) all
	@scripts/demo/run.sh $(BUILD)/bin $(BUILD)/demo

EXAMPLE ?= $(BUILD)/example

# Of the tests' Python packages, the example needs only Pillow, which draws its receipts.
example-setup:
	@scripts/setup.sh build
	@$(SUBMAKE) all
	@python3 -m venv $(EXAMPLE)/venv
	@$(EXAMPLE)/venv/bin/pip install -q --disable-pip-version-check -c scripts/packages/python.txt pillow

# Where docs/tutorial.md starts.
example-data: example-setup
	$(EXAMPLE)/venv/bin/python scripts/example/receipts.py $(EXAMPLE)/data 64 20

example: example-setup
	@PYTHON=$(EXAMPLE)/venv/bin/python scripts/example/run.sh $(BUILD)/bin $(EXAMPLE)

example-check: test-packages
	$(VENV)/bin/python scripts/example/check.py $(EXAMPLE)

bench: bench-prep
	@$(MAKE) --no-print-directory bench-train
	@$(MAKE) --no-print-directory bench-generate
	@$(MAKE) --no-print-directory bench-attention

bench-prep: test-packages
	@$(SUBMAKE) test-programs
	$(VENV)/bin/python scripts/bench/prep.py --build $(BUILD)
	$(VENV)/bin/python scripts/bench/scale.py --build $(BUILD)
	$(VENV)/bin/python scripts/bench/containers.py --build $(BUILD)

bench-train: test-packages
	@$(SUBMAKE) all
	$(VENV)/bin/python scripts/bench/train.py --programs $(BUILD)/bin $(BENCH)

bench-generate: test-packages
	@$(SUBMAKE) all
	$(VENV)/bin/python scripts/bench/generate.py --programs $(BUILD)/bin $(BENCH)

bench-attention: test-packages
	@$(SUBMAKE) kernel-harness
	$(VENV)/bin/python scripts/bench/attention.py --harness $(BUILD)/tests/kernels/harness
