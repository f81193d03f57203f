# tests/unit/FOLDER/NAME.c is a cmocka program for code in FOLDER, built as build/tests/unit/FOLDER/NAME.

UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(call sources,tests/unit,c))

$(BUILD)/tests/unit/shared/%: $(call objects,tests/unit/shared/%.c) $(call archives,shared)
	$(call link,-lcmocka)

$(BUILD)/tests/unit/prep/%: $(call objects,tests/unit/prep/%.c) $(call archives,prep shared)
	$(call link,-lcmocka $(PREP_LIBRARIES))

$(BUILD)/tests/unit/train/%: $(call objects,tests/unit/train/%.c) $(call archives,train kernels shared)
	$(call link,-lcmocka $(TRAIN_LIBRARIES))

# tests/tools/FOLDER/NAME.c opens code in FOLDER to the Python tests, as build/tests/tools/FOLDER/NAME.
TEST_TOOLS := $(patsubst %.c,$(BUILD)/%,$(call sources,tests/tools,c))

$(BUILD)/tests/tools/shared/%: $(call objects,tests/tools/shared/%.c) $(call archives,shared)
	$(call link,)

$(BUILD)/tests/tools/prep/%: $(call objects,tests/tools/prep/%.c) $(call archives,prep shared)
	$(call link,$(PREP_LIBRARIES))

$(BUILD)/tests/tools/train/%: $(call objects,tests/tools/train/%.c) $(call archives,train kernels shared)
	$(call link,$(TRAIN_LIBRARIES))

.PHONY: test-programs
test-programs: all $(UNIT_TESTS) $(TEST_TOOLS)
