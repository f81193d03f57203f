# `make` builds both programs into build/bin. docs/install.md lists the variables and the packages, and
# docs/contributing.md the checks.

BUILD ?= build
VERSION := 0.1.0

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all prep train clean

include scripts/make/compile.mk
include scripts/make/cuda.mk
include scripts/make/programs.mk
include $(wildcard scripts/make/targets/*.mk)

all: prep train
prep: $(BUILD)/bin/vltune-prep
train: $(BUILD)/bin/vltune-train

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/objects -name '*.d' 2>/dev/null)
