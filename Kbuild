# SPDX-License-Identifier: GPL-2.0
#
#   make -C KERNEL M=$PWD MO=OUT modules
#
# The out-of-tree build, of one ferro.ko that has the abstraction in it. A kernel tree uses the Kbuild
# files under drivers/ instead. CONFIG_INFINIBAND_FERRO_KUNIT_TEST=y builds in the KUnit suites, and
# FERRO_RUSTDOC=y renders the abstraction's manual in OUT/doc.

rdma-needs := PCI_MSI 64BIT $(if $(CONFIG_INFINIBAND_FERRO_KUNIT_TEST),KUNIT)
include $(src)/scripts/kbuild/rdma.mk
include $(src)/scripts/kbuild/rustdoc.mk

ferro-main := drivers/infiniband/hw/ferro/ferro_main.o
ferro-abi := include/ferro/ferro_abi.o

obj-m += ferro.o
ferro-y := $(ferro-main) $(ferro-abi) $(rdma-crates)

RUSTFLAGS_$(ferro-abi) += --emit=metadata=$(obj)/libferro_abi.rmeta
RUSTFLAGS_$(ferro-main) += $(rdma-rustflags) --extern ferro_abi
$(obj)/$(ferro-main): $(obj)/rdma.o $(obj)/$(ferro-abi)
clean-files += libferro_abi.rmeta

ifeq ($(CONFIG_INFINIBAND_FERRO_KUNIT_TEST),y)
RUSTFLAGS_rdma.o += --cfg CONFIG_INFINIBAND_RUST_KUNIT_TEST
RUSTFLAGS_$(ferro-main) += --cfg CONFIG_INFINIBAND_FERRO_KUNIT_TEST --extern rdma_sys
endif
