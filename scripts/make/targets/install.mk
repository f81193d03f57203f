# Installing and packaging. The programs find each other and the modules by relative paths, so a tree can move.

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
	$(if $(MODULES),install -D -s -m 644 -t '$(ROOT)/lib/vltune' $(MODULES))
	$(if $(ARROW_COPIES),install -m 644 -t '$(ROOT)/lib/vltune' $(ARROW_LIBRARIES))
	$(if $(ARROW_NOTICES),install -D -m 644 -t '$(ROOT)/share/doc/vltune-prep/arrow' $(ARROW_NOTICES))

install-train: train
	$(call install_program,vltune-train)
	install $(SCRIPTS) '$(ROOT)/bin'

INSTALL_BUILT = $(MAKE) --no-print-directory --assume-old=prep --assume-old=train
PACKAGES ?= $(BUILD)
BUNDLE = vltune-$(VERSION)-$(shell uname -m)

bundle: all
	@scripts/setup.sh package
	rm -rf $(PACKAGES)/$(BUNDLE)
	$(INSTALL_BUILT) install DESTDIR= PREFIX=$(PACKAGES)/$(BUNDLE)
	scripts/package/bundle.sh $(PACKAGES)/$(BUNDLE)
	tar -C $(PACKAGES) -czf $(PACKAGES)/$(BUNDLE).tar.gz $(BUNDLE)
	@echo "Unpack $(PACKAGES)/$(BUNDLE).tar.gz anywhere, and run its bin/vltune-train"

deb: all
	@scripts/setup.sh package
	rm -rf $(PACKAGES)/deb
	$(INSTALL_BUILT) install-prep DESTDIR=$(PACKAGES)/deb/prep PREFIX=/usr
	$(INSTALL_BUILT) install-train DESTDIR=$(PACKAGES)/deb/train PREFIX=/usr
	scripts/package/deb.sh $(PACKAGES)/deb/prep vltune-prep $(VERSION) 'prepare images, video and chats for vltune-train' $(PACKAGES)
	scripts/package/deb.sh $(PACKAGES)/deb/train vltune-train $(VERSION) 'fine-tune vision-language models' $(PACKAGES) \
		'vltune-prep (= $(VERSION))'
