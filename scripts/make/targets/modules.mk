# The modules that vltune-prep loads on first use. Each is built if its libraries are there, unless its variable is 0.

has_package = $(shell pkg-config --exists $(1) 2>/dev/null && echo 1 || echo 0)
VIDEO_PACKAGES := libavformat libavcodec libswscale libavutil
VIDEO ?= $(call has_package,'libavformat >= 59' $(VIDEO_PACKAGES))
HEIF ?= $(call has_package,'libheif >= 1.13')
PDF ?= $(call has_package,poppler-glib)

comma := ,
run_path = $(patsubst -L%,-Wl$(comma)-rpath$(comma)%,$(shell pkg-config --libs-only-L $(1)))
MODULE_BASE := $(call objects,prep/image/pixels/pixels.c shared/base/error.c shared/base/memory.c)

# $(call module,NAME,SOURCES,PACKAGES). Its packages' headers come first, since another package may name a folder that
# also holds the system's release of them.
define module
MODULES += $(BUILD)/lib/vltune/libvltune-$(1).so
TIDY_INCLUDES += $(call package_includes,$(3))
$(call objects,$(2)): INCLUDES := $(call package_includes,$(3)) $(INCLUDES)
$(call objects,$(2)): $(call remember,$(1),$(call package_includes,$(3)))

$(BUILD)/lib/vltune/libvltune-$(1).so: $(call objects,$(2)) $(MODULE_BASE) scripts/make/module.map
	$$(call say,LINK) $$(CC) -shared -Wl,--version-script=$$(filter %.map,$$^) \
		-Wl,--enable-new-dtags,-rpath,'$$$$ORIGIN' $$(ALL_LDFLAGS) $$(filter %.o,$$^) \
		$$(call package_libraries,$(3)) $$(call run_path,$(3)) -lm -o $$@
endef

ifeq ($(VIDEO),1)
$(eval $(call module,video,$(call sources,prep/video/ffmpeg,c),$(VIDEO_PACKAGES)))
endif
ifeq ($(HEIF),1)
$(eval $(call module,heif,prep/image/modules/heif.c,libheif))
endif
ifeq ($(PDF),1)
$(eval $(call module,pdf,prep/image/modules/pdf.c,poppler-glib))
endif

# The test tools look for the modules beside their own folder, as the program does.
$(BUILD)/tests/tools/lib:
	$(call say,LN) mkdir -p $(BUILD)/lib; ln -sfn ../../lib $@

prep: $(MODULES)
$(BUILD)/bin/vltune-prep: | $(MODULES)
$(BUILD)/tests/tools/prep/media $(BUILD)/tests/tools/prep/index: | $(BUILD)/tests/tools/lib $(MODULES)
