# Builds the stand-ins into BUILD. `.ci/on-stand-in` runs it, with the toolkit's CUDA_HOME and TOOLKIT.

HERE := $(CURDIR)
OWN := $(abspath ../../candle-fsdp/kernels/src/gpu/source)
HEADERS := -isystem $(CUDA_HOME)/include -isystem $(CUDA_HOME)/include/cccl -isystem $(TOOLKIT)/include
# A fiber jumps between stacks, which a fortified `longjmp` refuses.
COMMON := $(CXX) -std=c++17 -fPIC -march=native -U_FORTIFY_SOURCE $(HEADERS)
COMPILE := $(COMMON) -O2 -Wall -Werror -Wno-unused-result -DBUILD='"$(BUILD)"'
# The sanitizers' hooks are the stand-in's own, in driver/grid.cpp.
COMPILE_KERNEL := $(COMMON) -O2 -fpeel-loops -w -fno-exceptions -fno-math-errno -fno-strict-aliasing \
  -fvisibility-inlines-hidden -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0
# Programs ask for some libraries' symbols by a version, which is the library's name.
LINK = $(CXX) -shared -Wl,-soname,$(@F),--default-symver,-z,defs $^ -o $@

LIBRARIES := $(addprefix $(BUILD)/lib/,libcuda.so.1 libcublas.so.13 libcublasLt.so.13 libcurand.so.10 libnccl.so.2 libcudnn.so.9)
DRIVER := $(BUILD)/lib/libcuda.so.1

all: $(LIBRARIES) $(BUILD)/build-kernel $(BUILD)/planted

$(BUILD)/%.o: %.cpp stand_in.h $(wildcard driver/*.h) Makefile
	@mkdir -p $(@D) $(BUILD)/lib
	$(COMPILE) $(if $(filter driver/products driver/memory,$*),-O3) -c $< -o $@

$(DRIVER): $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard driver/*.cpp))
	$(LINK)
$(BUILD)/lib/libcublas.so.13 $(BUILD)/lib/libcublasLt.so.13: $(BUILD)/cublas.o $(DRIVER)
	$(LINK)
$(BUILD)/lib/libcurand.so.10: $(BUILD)/curand.o $(DRIVER)
	$(LINK)
$(BUILD)/lib/libnccl.so.2: $(BUILD)/nccl.o $(DRIVER)
	$(LINK)
$(BUILD)/lib/libcudnn.so.9: $(BUILD)/cudnn.o $(DRIVER)
	$(LINK)

$(BUILD)/planted: $(BUILD)/planted.o $(DRIVER) $(BUILD)/lib/libcublas.so.13 $(BUILD)/lib/libnccl.so.2
	$(CXX) $^ -o $@

# The folder of the candle-kernels that Cargo.lock names.
$(BUILD)/candle-path: ../../Cargo.lock
	@mkdir -p $(@D)
	MAKEFLAGS= cargo metadata --locked --format-version 1 --features candle-fsdp/cuda --filter-platform $$(MAKEFLAGS= rustc --print host-tuple) | \
	  grep -o '"[^"]*/candle-kernels-[0-9.]*/Cargo.toml"' | sed 's/^"//; s/Cargo.toml"/src/' >$@.part
	test -s $@.part && { cmp -s $@.part $@ && touch $@ || mv $@.part $@; }

# A change to anything that kernels are built from throws away those that have been built.
$(BUILD)/build-kernel: build-kernel kernel.h candle_kernel.h driver/grid.h Makefile $(wildcard $(OWN)/*.cu) $(BUILD)/candle-path
	rm -rf $(BUILD)/kernels
	echo '#include "$(HERE)/candle_kernel.h"' >$(BUILD)/candle_kernel.h
	$(COMPILE_KERNEL) -x c++-header $(BUILD)/candle_kernel.h
	sed "/^set -/a here='$(HERE)' build='$(BUILD)' own='$(OWN)' candle='$$(cat $(BUILD)/candle-path)' compile='$(COMPILE_KERNEL)'" $< >$@
	chmod +x $@
