# Each top-level folder becomes an archive, which the programs and the C tests link.

# The modules are libraries of their own; see targets/modules.mk.
PREP_SOURCES := $(filter-out prep/main.c prep/video/ffmpeg/% prep/image/modules/% prep/records/containers/parquet/%,\
	$(call sources,prep,c))
TRAIN_SOURCES := $(filter-out train/main.c,$(call sources,train,c))
KERNEL_SOURCES := $(filter-out kernels/cuda/%,$(call sources,kernels,c))

$(BUILD)/archives/shared.a: $(call objects,$(call sources,shared,c)) $(PROTO_OBJECTS)
$(BUILD)/archives/prep.a: $(call objects,$(PREP_SOURCES))
$(BUILD)/archives/train.a: $(call objects,$(TRAIN_SOURCES))
$(BUILD)/archives/kernels.a: $(call objects,$(KERNEL_SOURCES)) $(CUDA_OBJECTS) $(BACK_ENDS_FILE)

COMMIT := $(shell git rev-parse --short HEAD 2>/dev/null || echo unknown)
$(call objects,shared/base/version.c): DEFINES += -DVL_VERSION='"$(VERSION)"' -DVL_COMMIT='"$(COMMIT)"'
$(call objects,shared/base/version.c): $(call remember,version,$(VERSION) $(COMMIT))

archives = $(patsubst %,$(BUILD)/archives/%.a,$(1))
SHARED_LIBRARIES = $(call package_libraries,$(SHARED_PACKAGES)) -ldl -lm
# Of libarchive only the tar reader is needed. Its shared form would bring libxml2 and ICU, 35 MB, into every bundle.
TAR_LIBRARY := $(or $(wildcard $(filter /%,$(shell $(CC) -print-file-name=libarchive.a))),-larchive)
# A sanitizer must find C++'s runtime at the start, or it aborts when Arrow throws.
CXX_RUNTIME := -Wl,--push-state,--no-as-needed -lstdc++ -Wl,--pop-state
PREP_LIBRARIES = $(TAR_LIBRARY) -lcsv $(call package_libraries,$(PREP_PACKAGES)) $(if $(SANITIZE),$(CXX_RUNTIME))
TRAIN_LIBRARIES = $(call package_libraries,$(TRAIN_PACKAGES)) $(CUDA_LIBRARIES)

# A bundle keeps its libraries in lib/ beside bin/. The newer kind of path yields to LD_LIBRARY_PATH, by which
# users choose their NCCL or cuBLAS.
link = $(call say,LINK) $(CC) -Wl,--enable-new-dtags,-rpath,'$$ORIGIN/../lib/vltune' $(ALL_LDFLAGS) \
	$(filter %.o,$^) $(filter %.a,$^) $(1) $(SHARED_LIBRARIES) -o $@

$(BUILD)/bin/vltune-prep: $(call objects,prep/main.c) $(call archives,prep shared)
	$(call link,$(PREP_LIBRARIES))

$(BUILD)/bin/vltune-train: $(call objects,train/main.c) $(call archives,train kernels shared)
	$(call link,$(TRAIN_LIBRARIES))

SCRIPTS := $(BUILD)/bin/vltune-wandb $(BUILD)/bin/vltune-convert-pickle $(BUILD)/bin/vltune-reward
train: $(SCRIPTS)
$(BUILD)/bin/vltune-wandb: scripts/wandb_report.py
$(BUILD)/bin/vltune-convert-pickle: scripts/convert_pickle.py
$(BUILD)/bin/vltune-reward: scripts/reward.py
$(SCRIPTS):
	$(call say,COPY) install $< $@
