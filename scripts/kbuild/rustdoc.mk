# SPDX-License-Identifier: GPL-2.0
# Renders the abstraction's documentation; Kbuild has no rustdoc rule for modules.

quiet_cmd_rdma_rustdoc = RUSTDOC $<
      cmd_rdma_rustdoc = OBJTREE=$(abspath $(objtree)) $(RUSTDOC) $(rust_common_flags) -Dwarnings \
	$(filter --target=%,$(KBUILD_RUSTFLAGS)) @$(objtree)/include/generated/rustc_cfg \
	-Zunstable-options -Zcrate-attr=no_std -Zcrate-attr='feature($(rust_allowed_features))' \
	--sysroot=/dev/null -L $(objtree)/rust -L $(obj) --extern kernel --extern pin_init \
	--extern zerocopy --extern rdma_sys -o $(obj)/doc $< && touch $@

$(obj)/rustdoc-stamp: $(rdma-src)/rdma.rs $(obj)/rdma.o
	$(call cmd,rdma_rustdoc)

always-$(FERRO_RUSTDOC) += rustdoc-stamp
clean-files += doc
