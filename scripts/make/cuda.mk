# The CUDA back end, built where there is an nvcc unless CUDA=0.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
CUDA ?= $(if $(NVCC),1,0)

ifeq ($(CUDA),1)
# Ada has code of its own for FP8, and Blackwell wherever the toolkit knows it. The demo and the checks run where they
# are built, so they save minutes by compiling for this machine's cards alone.
ALL_ARCHS := 80 89 90 $(patsubst sm_%,%,$(filter sm_100 sm_120,$(shell $(NVCC) --list-gpu-code)))
ifneq ($(filter demo example% test% bench%,$(MAKECMDGOALS)),)
OWN_ARCHS := $(filter $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d .),$(ALL_ARCHS))
export CUDA_ARCHS ?= $(or $(OWN_ARCHS),80 90)
endif
CUDA_ARCHS ?= $(ALL_ARCHS)
CUDA_HOME := $(abspath $(dir $(realpath $(NVCC)))..)
CUDA_OBJECTS := $(call objects,$(call sources,kernels/cuda,cu))
CUDA_LIBRARIES := -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -Wl,-rpath,$(CUDA_HOME)/lib64:/usr/local/cuda/lib64 \
	-lcublasLt -lcudart_static -lstdc++ -lrt
NVCCFLAGS ?= -O3 -lineinfo
ALL_NVCCFLAGS = -std=c++17 -I. -Xfatbin -compress-all -Xcompiler -Wall,-Wextra,-Wno-missing-field-initializers,-fPIC \
	$(if $(filter 1,$(WERROR)),-Werror all-warnings) $(NVCCFLAGS)
CUDA_FLAGS_FILE := $(call remember,cuda,$(NVCC) $(ALL_NVCCFLAGS) $(CUDA_ARCHS))

# Cards newer than the last named architecture run its PTX. Files named *_sm90.cu use Hopper's own instructions.
GENCODE = $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	-gencode arch=compute_$(lastword $(CUDA_ARCHS)),code=compute_$(lastword $(CUDA_ARCHS))
$(BUILD)/objects/%_sm90.cu.o: GENCODE = -gencode arch=compute_90a,code=sm_90a

$(BUILD)/objects/%.cu.o: %.cu $(CUDA_FLAGS_FILE)
	$(call say,NVCC) $(CCACHE) $(NVCC) $(ALL_NVCCFLAGS) $(GENCODE) -MD -MP -MF $(@:.o=.d) -c $< -o $@
else
# Stands in for the back end, and says that this build has none.
CUDA_OBJECTS := $(call objects,$(wildcard kernels/cuda/absent.c))
endif

BACK_ENDS_FILE := $(call remember,back-ends,$(CUDA))
