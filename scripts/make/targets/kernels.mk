# The harness that checks and times every operation of the kernel tables; see docs/kernels.md.

$(BUILD)/tests/kernels/harness: $(call objects,$(call sources,tests/kernels,c)) $(call archives,kernels shared)
	$(call link,$(TRAIN_LIBRARIES))

.PHONY: kernel-harness
kernel-harness test-programs: $(BUILD)/tests/kernels/harness
