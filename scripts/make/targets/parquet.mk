# The Arrow module, which vltune-prep loads on first use. PARQUET=0, or no Arrow, leaves it out. Arrow is the system's, or
# else the one that scripts/setup.sh takes from pyarrow's wheel; that one's two libraries go beside the module.

ARROW_DIR ?= $(firstword $(wildcard $(addsuffix /vltune/arrow,$(XDG_CACHE_HOME) $(HOME)/.cache)))
SYSTEM_ARROW := $(shell pkg-config --exists 'parquet >= 23' 2>/dev/null && echo 1)
PARQUET ?= $(if $(SYSTEM_ARROW)$(ARROW_DIR),1,0)
PARQUET_FOLDER := prep/records/containers/parquet

ifeq ($(PARQUET),1)
PARQUET_MODULE := $(BUILD)/lib/vltune/libvltune-parquet.so
MODULES += $(PARQUET_MODULE)
ifeq ($(SYSTEM_ARROW),1)
ARROW_INCLUDES := $(call package_includes,parquet)
ARROW_LIBRARIES := $(call package_libraries,parquet)
else
ARROW_INCLUDES := -isystem $(ARROW_DIR)/include
ARROW_LIBRARIES := $(wildcard $(ARROW_DIR)/lib*.so.*)
ARROW_COPIES := $(addprefix $(BUILD)/lib/vltune/,$(notdir $(ARROW_LIBRARIES)))
ARROW_NOTICES := $(wildcard $(ARROW_DIR)/*.txt)
endif
TIDY_INCLUDES += $(ARROW_INCLUDES)

$(call objects,$(PARQUET_FOLDER)/rows.c): INCLUDES += $(ARROW_INCLUDES)

# Arrow does all the work, and its headers are slow to compile. So this file gets the same few flags in every build.
$(call objects,$(PARQUET_FOLDER)/reader.cc): $(addprefix $(PARQUET_FOLDER)/,reader.cc reader.h module.h) \
		$(call remember,arrow,$(CXX) $(ARROW_INCLUDES) $(ARROW_LIBRARIES))
	$(call say,CXX) $(CCACHE) $(CXX) -std=c++20 -fPIC -Wall $(if $(filter 1,$(WERROR)),-Werror) -I. $(ARROW_INCLUDES) \
		$(call package_includes,jansson) -c $< -o $@

$(ARROW_COPIES): $(BUILD)/lib/vltune/%: $(ARROW_DIR)/%
	$(call say,LN) ln -sf $< $@

$(PARQUET_MODULE): $(call objects,$(PARQUET_FOLDER)/reader.cc $(PARQUET_FOLDER)/rows.c shared/base/error.c) \
		scripts/make/module.map | $(ARROW_COPIES)
	$(call say,LINK) $(CXX) -shared -Wl,--version-script=$(filter %.map,$^) -Wl,--enable-new-dtags,-rpath,'$$ORIGIN' \
		$(ALL_LDFLAGS) $(filter %.o,$^) $(ARROW_LIBRARIES) $(call package_libraries,jansson) -o $@

prep: $(PARQUET_MODULE)
$(BUILD)/bin/vltune-prep $(BUILD)/tests/tools/prep/index: | $(PARQUET_MODULE)
endif
