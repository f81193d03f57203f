# The Python package. Its build hook, scripts/python/hatch_build.py, calls the first two targets.

WHEEL_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/vltune/wheel-tools

.PHONY: wheel-versions wheel-tree wheel

wheel-versions:
	@echo $(VERSION) $(if $(filter 1,$(CUDA)),$$($(NVCC) --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p'))

wheel-tree: all install
	install -D -s -m 644 -t '$(ROOT)/lib/vltune' $(FEED_LIBRARY)
	rm -r '$(ROOT)/share/man' '$(ROOT)/share/bash-completion'

wheel: all
	@scripts/setup.sh package
	VLTUNE_BUILD=$(BUILD) scripts/package/wheel.sh $(WHEEL_TOOLS) $(PACKAGES)
