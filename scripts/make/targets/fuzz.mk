# tests/fuzz/NAME.c is a libFuzzer target, built by clang with its sanitizers as build/fuzz/tests/fuzz/NAME.

.PHONY: fuzzers fuzz-targets

fuzzers:
	@$(MAKE) --no-print-directory fuzz-targets BUILD=$(BUILD)/fuzz CC=clang CUDA=0 CFLAGS='-O1 -g1' \
		SANITIZE=address,undefined,fuzzer-no-link

fuzz-targets: $(patsubst %.c,$(BUILD)/%,$(call sources,tests/fuzz,c))

$(BUILD)/tests/fuzz/%: $(call objects,tests/fuzz/%.c) $(call archives,prep shared)
	$(call link,-fsanitize=fuzzer $(PREP_LIBRARIES))
