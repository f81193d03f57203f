# The FFmpeg module, which vltune-prep loads on first use. VIDEO=0, or no FFmpeg 5 or newer, leaves it out.

VIDEO_PACKAGES := libavformat libavcodec libswscale libavutil
VIDEO ?= $(shell pkg-config --exists 'libavformat >= 59' $(VIDEO_PACKAGES) 2>/dev/null && echo 1 || echo 0)

ifeq ($(VIDEO),1)
VIDEO_MODULE := $(BUILD)/lib/vltune/libvltune-video.so
VIDEO_OBJECTS := $(call objects,$(call sources,prep/video/ffmpeg,c))
VIDEO_INCLUDES := $(call package_includes,$(VIDEO_PACKAGES))
comma := ,
VIDEO_RUN_PATH := $(patsubst -L%,-Wl$(comma)-rpath$(comma)%,$(shell pkg-config --libs-only-L $(VIDEO_PACKAGES)))

# First, since another package may name a folder that also holds the system's FFmpeg.
$(VIDEO_OBJECTS): INCLUDES := $(VIDEO_INCLUDES) $(INCLUDES)
$(VIDEO_OBJECTS): $(call remember,video,$(VIDEO_INCLUDES))
TIDY_INCLUDES += $(VIDEO_INCLUDES)

$(VIDEO_MODULE): $(VIDEO_OBJECTS) scripts/make/module.map \
		$(call objects,prep/image/pixels/orient.c prep/image/pixels/pixels.c shared/base/error.c shared/base/memory.c)
	$(call say,LINK) $(CC) -shared -Wl,--version-script=$(filter %.map,$^) \
		-Wl,--enable-new-dtags,-rpath,'$$ORIGIN' $(ALL_LDFLAGS) $(filter %.o,$^) \
		$(call package_libraries,$(VIDEO_PACKAGES)) $(VIDEO_RUN_PATH) -lm -o $@

# The test tools look for the module beside their own folder, as the program does.
$(BUILD)/tests/tools/lib: | $(VIDEO_MODULE)
	$(call say,LN) ln -sfn ../../lib $@

prep: $(VIDEO_MODULE)
$(BUILD)/bin/vltune-prep: | $(VIDEO_MODULE)
$(BUILD)/tests/tools/prep/media $(BUILD)/tests/tools/prep/index: | $(BUILD)/tests/tools/lib
endif
