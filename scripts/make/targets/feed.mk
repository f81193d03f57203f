# The feed as a library, which the Python package loads.
FEED_LIBRARY := $(BUILD)/lib/vltune/libvltune-feed.so

$(FEED_LIBRARY): $(call objects,shared/feed/client.c) $(call archives,shared) shared/feed/exports.map
	$(call say,LINK) $(CC) -shared -Wl,--version-script=$(filter %.map,$^) $(ALL_LDFLAGS) \
		$(filter %.o %.a,$^) $(SHARED_LIBRARIES) -o $@

.PHONY: feed
feed: $(FEED_LIBRARY)
all: feed

# The feed starts the vltune-prep that lies beside its program, so its test driver needs one there.

$(BUILD)/tests/tools/train/pull: | $(BUILD)/tests/tools/train/vltune-prep

$(BUILD)/tests/tools/train/vltune-prep: | $(BUILD)/bin/vltune-prep
	$(call say,LN) ln -sf ../../../bin/vltune-prep $@

# The tests of the threaded service code, under ThreadSanitizer.
THREAD_TESTS := tests/end_to_end/test_feed.py $(patsubst %,tests/faults/test_%.py,hosts cache ranks)

.PHONY: test-threads
test-threads: test-packages
	@$(SUBMAKE) all $(patsubst %,$(BUILD)/tsan/tests/tools/train/%,pull ranks) BUILD=$(BUILD)/tsan CUDA=0 \
		CFLAGS='-O1 -g1' SANITIZE=thread
	VLTUNE_BUILD=$(BUILD)/tsan TSAN_OPTIONS='suppressions=$(CURDIR)/tests/support/tsan.supp atexit_sleep_ms=0' \
		$(PYTEST) -m 'not reference' $(THREAD_TESTS)
