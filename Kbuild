# SPDX-License-Identifier: GPL-2.0
#
#   make -C KERNEL M=$PWD MO=OUT modules
#
# Nothing reads Kconfig in an out-of-tree build, so its symbols are make variables here, and its
# dependencies are checked below. FERRO_RUSTDOC=y also renders the abstraction's manual in OUT/doc.

CONFIG_INFINIBAND_FERRO ?= m

# "make clean" reads this file without a configuration.
ifdef CONFIG_CC_VERSION_TEXT
ferro-needs := RUST PCI_MSI INFINIBAND_USER_ACCESS 64BIT PAGE_SIZE_4KB \
	$(if $(CONFIG_INFINIBAND_FERRO_KUNIT_TEST),KUNIT)
$(foreach option,$(ferro-needs),$(if $(CONFIG_$(option)),,\
	$(error Ferro needs a kernel configured with CONFIG_$(option), and $(objtree) is not)))
ifeq ($(wildcard $(objtree)/rust/libkernel.rmeta),)
$(error $(objtree) lacks the Rust metadata that Ferro is built against: \
	run "make modules_prepare" on the kernel's full source)
endif
endif

ferro-driver := drivers/infiniband/hw/ferro
ferro-rdma := drivers/infiniband/rust
ferro-abi := include/ferro

obj-$(CONFIG_INFINIBAND_FERRO) += ferro.o
ferro-y := $(ferro-driver)/ferro.o $(ferro-abi)/ferro_abi.o \
	$(addprefix $(ferro-rdma)/,rdma.o rdma_sys.o helpers.o)

rustflags-y += -L $(obj)
rustflags-$(CONFIG_INFINIBAND_FERRO_KUNIT_TEST) += --cfg CONFIG_INFINIBAND_FERRO_KUNIT_TEST \
	--cfg CONFIG_RUST_RDMA_KUNIT_TEST

# Each library crate leaves metadata for its users. Only the abstraction sees the bindings.
RUSTFLAGS_$(ferro-abi)/ferro_abi.o := --emit=metadata=$(obj)/libferro_abi.rmeta
RUSTFLAGS_$(ferro-rdma)/rdma_sys.o := --emit=metadata=$(obj)/librdma_sys.rmeta
RUSTFLAGS_$(ferro-rdma)/rdma.o := --emit=metadata=$(obj)/librdma.rmeta --extern rdma_sys
RUSTFLAGS_$(ferro-driver)/ferro.o := --extern rdma --extern ferro_abi

$(obj)/$(ferro-rdma)/rdma.o: $(obj)/$(ferro-rdma)/rdma_sys.o
$(obj)/$(ferro-driver)/ferro.o: $(obj)/$(ferro-rdma)/rdma.o $(obj)/$(ferro-abi)/ferro_abi.o
clean-files += *.rmeta

include $(src)/scripts/kbuild/bindings.mk
include $(src)/scripts/kbuild/rustdoc.mk
