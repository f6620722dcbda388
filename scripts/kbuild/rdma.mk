# SPDX-License-Identifier: GPL-2.0
# Links a copy of the abstraction into an out-of-tree driver, so that the module loads by itself on a
# stock kernel. The driver's Kbuild includes this, and uses:
#
#   $(rdma-crates)      the objects to add to the module
#   $(rdma-rustflags)   the flags for the driver's crate, whose object depends on $(obj)/rdma.o
#
# Nothing reads Kconfig in such a build, so the options that the driver needs go in $(rdma-needs).

rdma-src := $(abspath $(dir $(lastword $(MAKEFILE_LIST)))/../../drivers/infiniband/rust)
rdma-rustflags := -L $(obj) --extern rdma

# "make clean" reads this file without a configuration.
ifdef CONFIG_CC_VERSION_TEXT
$(foreach option,RUST SYSFS INFINIBAND_USER_ACCESS $(rdma-needs),$(if $(CONFIG_$(option)),,\
	$(error This driver needs a kernel configured with CONFIG_$(option), and $(objtree) is not)))
ifeq ($(wildcard $(objtree)/rust/libkernel.rmeta),)
$(error $(objtree) lacks the Rust metadata that this driver is built against: \
	run "make modules_prepare" on the kernel's full source)
endif
ifeq ($(shell grep -w user_attr_mask $(srctree)/include/rdma/ib_verbs.h),)
RUSTFLAGS_rdma.o += --cfg core_lacks_user_mask
endif
endif

include $(rdma-src)/Makefile.crates
