# Installing and packaging. The programs find each other and the video module by relative paths, so a tree can move.

PREFIX ?= /usr/local
ROOT = $(DESTDIR)$(PREFIX)

.PHONY: install install-prep install-train bundle deb

install: install-prep install-train

define install_program
	install -D -s $(BUILD)/bin/$(1) '$(ROOT)/bin/$(1)'
	install -d '$(ROOT)/share/man/man1' '$(ROOT)/share/bash-completion/completions' '$(ROOT)/share/doc/$(1)/docs'
	$(BUILD)/bin/$(1) --man-page > '$(ROOT)/share/man/man1/$(1).1'
	$(BUILD)/bin/$(1) --bash-completion > '$(ROOT)/share/bash-completion/completions/$(1)'
	install -m 644 README.md '$(ROOT)/share/doc/$(1)'
	install -m 644 docs/*.md '$(ROOT)/share/doc/$(1)/docs'
endef

install-prep: prep
	$(call install_program,vltune-prep)
	$(if $(VIDEO_MODULE),install -D -s -m 644 -t '$(ROOT)/lib/vltune' $(VIDEO_MODULE))

install-train: train
	$(call install_program,vltune-train)
	install $(SCRIPTS) '$(ROOT)/bin'

BUNDLE = vltune-$(VERSION)-$(shell uname -m)

bundle: all
	rm -rf $(BUILD)/$(BUNDLE)
	$(MAKE) --no-print-directory install DESTDIR= PREFIX=$(BUILD)/$(BUNDLE)
	scripts/package/bundle.sh $(BUILD)/$(BUNDLE)
	tar -C $(BUILD) -czf $(BUILD)/$(BUNDLE).tar.gz $(BUNDLE)
	@echo "Unpack $(BUILD)/$(BUNDLE).tar.gz anywhere, and run its bin/vltune-train"

deb: all
	@scripts/setup.sh package
	rm -rf $(BUILD)/deb
	$(MAKE) --no-print-directory install-prep DESTDIR=$(BUILD)/deb/prep PREFIX=/usr
	$(MAKE) --no-print-directory install-train DESTDIR=$(BUILD)/deb/train PREFIX=/usr
	scripts/package/deb.sh $(BUILD)/deb/prep vltune-prep $(VERSION) 'prepare images, video and chats for vltune-train' $(BUILD)
	scripts/package/deb.sh $(BUILD)/deb/train vltune-train $(VERSION) 'fine-tune vision-language models' $(BUILD) \
		'vltune-prep (= $(VERSION))'
