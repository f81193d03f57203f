# The feed starts the vltune-prep that lies beside its program, so its test driver needs one there.

$(BUILD)/tests/tools/train/pull: | $(BUILD)/tests/tools/train/vltune-prep

$(BUILD)/tests/tools/train/vltune-prep: | $(BUILD)/bin/vltune-prep
	$(call say,LN) ln -sf ../../../bin/vltune-prep $@
