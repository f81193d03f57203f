# How C and protobuf sources become objects. Sources are found by folder, so a new file needs no entry.

CCACHE := $(shell command -v ccache)
CFLAGS ?= -O2 -g1
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2 \
	-Wno-missing-field-initializers $(if $(filter 1,$(WERROR)),-Werror)
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)

SHARED_PACKAGES := libzmq libprotobuf-c jansson yaml-0.1 libpcre2-8 libutf8proc libxxhash libcurl libcrypto
PREP_PACKAGES := lmdb libjpeg libpng libdeflate libwebp libwebpdemux libtiff-4 libzstd zlib
TRAIN_PACKAGES := openblas libjpeg

# Packages' headers count as system headers, so that their warnings are not ours.
package_includes = $(patsubst -I%,-isystem %,$(foreach name,$(1),$(shell pkg-config --cflags $(name) 2>/dev/null || true)))
package_libraries = $(shell pkg-config --libs $(1))

INCLUDES := -I. -isystem $(BUILD)/generated $(call package_includes,$(SHARED_PACKAGES) $(PREP_PACKAGES) $(TRAIN_PACKAGES))
DEFINES := -D_GNU_SOURCE
# No contraction: a result must not depend on whether the compiler found a fused multiply-add.
ALL_CFLAGS = -std=c17 -pthread -fPIC -ffp-contract=off $(WARNINGS) $(DEFINES) $(INCLUDES) $(SANITIZER_FLAGS) \
	$(CPPFLAGS) $(CFLAGS)
ALL_LDFLAGS = -pthread -Wl,--as-needed $(SANITIZER_FLAGS) $(LDFLAGS)

sources = $(sort $(shell find $(1) -name '*.$(2)' 2>/dev/null))
objects = $(patsubst %,$(BUILD)/objects/%.o,$(1))

# Prints "VERB target" in place of the command, unless V=1.
say = $(if $(filter 1,$(V)),,@printf '  %-6s %s\n' $(1) $(patsubst $(BUILD)/%,%,$@);) mkdir -p $(@D);

# `$(call remember,NAME,TEXT)` names a file that changes when TEXT does, so that new flags rebuild what used them.
remember = $(shell mkdir -p $(BUILD)/flags; file=$(BUILD)/flags/$(1); \
	echo '$(2)' | cmp -s - $$file || echo '$(2)' > $$file; echo $$file)
C_FLAGS_FILE := $(call remember,c,$(CC) $(ALL_CFLAGS) $(LDFLAGS))

PROTO_SOURCES := $(patsubst %.proto,$(BUILD)/generated/%.pb-c.c,$(wildcard proto/*.proto))
PROTO_HEADERS := $(PROTO_SOURCES:.c=.h)
PROTO_OBJECTS := $(PROTO_SOURCES:.c=.o)

$(BUILD)/generated/%.pb-c.c $(BUILD)/generated/%.pb-c.h: %.proto
	$(call say,PROTO) protoc-c -I. --c_out=$(BUILD)/generated $<

$(BUILD)/generated/%.o: $(BUILD)/generated/%.c $(PROTO_HEADERS) $(C_FLAGS_FILE)
	$(call say,CC) $(CCACHE) $(CC) $(ALL_CFLAGS) -c $< -o $@

$(BUILD)/objects/%.c.o: %.c $(C_FLAGS_FILE) | $(PROTO_HEADERS)
	$(call say,CC) $(CCACHE) $(CC) $(ALL_CFLAGS) -MD -MP -c $< -o $@

$(BUILD)/archives/%.a:
	$(call say,AR) rm -f $@; $(AR) rcsT $@ $(filter %.o,$^)
